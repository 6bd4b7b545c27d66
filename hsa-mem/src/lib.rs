//! Safe access to ROCm memory: agents, regions, pools, vmem and allocators.

//! The scenario engine inside hsa-stress.

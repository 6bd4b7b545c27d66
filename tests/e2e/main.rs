//! End-to-end tests: the real command, on a real runtime.

mod support;

mod bench;
mod blame;
mod browser;
mod bugs;
mod causes;
mod checks;
mod compare;
mod devices;
mod emulate;
mod emulator;
mod excuses;
mod fetching;
mod hardware;
mod interrupted;
mod library;
mod manual;
mod native;
mod pairs;
mod planted;
mod processes;
mod quiet;
mod recording;
mod reproducers;
mod results;
mod routes;
mod running;
mod sanitizers;
mod selecting;
mod sequence;
mod shards;
mod traces;
mod triage;

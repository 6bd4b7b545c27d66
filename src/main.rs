//! The `hsa-stress` command.

fn main() -> std::process::ExitCode {
    hsa_stress::command_main()
}

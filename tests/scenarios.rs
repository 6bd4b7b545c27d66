//! The built-in suite, a test for each scenario.

fn main() -> std::process::ExitCode {
    hsa_stress::test_scenarios("scenarios")
}

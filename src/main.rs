fn main() -> std::process::ExitCode {
    vttc::run_command_line()
}

fn main() -> std::process::ExitCode {
    berth_gateway::run_child()
}

def pytest_terminal_summary(terminalreporter):
    for outcome in ("passed", "failed"):
        for report in terminalreporter.getreports(outcome):
            for name, value in report.user_properties if report.when == "call" else ():
                if name.endswith(" points"):
                    terminalreporter.write_line(f"{report.head_line}: {value} {name} tried")

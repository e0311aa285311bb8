"""`l3agent doctor`: whether this host can run the agent."""

from l3agent.cli import output
from l3agent.errors import ConfigError, one_line

_DESCRIPTION = """Check the config, kernel, programs, privileges, switch, broker, server and limits.

It changes nothing, and works beside either agent or none. Run it as the agent's user.
Exit status: 0 no errors, 1 errors."""
_COLOURS = {"ok": "green", "warning": "yellow", "error": "red"}


def main(argv: list[str]) -> int:
    parser = output.parser("doctor", _DESCRIPTION, "sudo -u neutron l3agent doctor")
    parser.add_argument("--json", action="store_true", help="print JSON")
    output.add_config_arguments(parser)
    arguments = parser.parse_args(argv)

    import msgspec

    from l3agent.config import loading
    from l3agent.dataplane.inquiries import Finding
    from l3agent.ops import client, doctor

    flags, found = client.or_usual_files(arguments.config), []
    try:
        findings = doctor.examine(loading.load(flags), flags)
    except ConfigError as error:
        findings = iter([Finding("config", "error", one_line(error), "correct it, and run this again")])
    # Line by line, as some checks wait for an answer.
    for finding in findings:
        found.append(finding)
        if not arguments.json:
            level = output.paint(f"{finding.level:<9}", _COLOURS[finding.level])
            print(f"{level}{finding.check:<20}{output.printable(finding.text)}", flush=True)
            if finding.remedy:
                print(f"{'':<29}remedy: {output.printable(finding.remedy)}", flush=True)
    healthy = all(finding.level != "error" for finding in found)
    if arguments.json:
        output.print_json({"healthy": healthy, "findings": msgspec.to_builtins(found)})
    return 0 if healthy else 1

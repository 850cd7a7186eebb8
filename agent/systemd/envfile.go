package systemd

import (
	"fmt"
	"regexp"
	"strings"
)

// ParseEnvFile reads NAME=value lines as systemd's EnvironmentFile does, so that
// commands run by hand see the service's settings. It leaves a value's quotes on.
// Complaints name the lines that systemd would skip, and quote none of them.
func ParseEnvFile(text string) (environ map[string]string, complaints []string) {
	environ = map[string]string{}
	assignment := regexp.MustCompile(`(?s)^([A-Za-z_]\w*)\s*=\s*(.*)$`)
	var line string
	for i, part := range regexp.MustCompile(`\r\n?|\n`).Split(text+"\n", -1) {
		line = strings.TrimLeft(line+part, " \t")
		if bare := strings.TrimPrefix(line, "\uFEFF"); bare == "" || bare[0] == '#' || bare[0] == ';' {
			line = ""
			continue
		}
		// Of two backslashes, the first escapes the second and not the line's end.
		if backslashes := len(part) - len(strings.TrimRight(part, `\`)); backslashes%2 == 1 {
			line = line[:len(line)-1]
			continue
		}
		if match := assignment.FindStringSubmatch(line); match != nil {
			environ[match[1]] = strings.TrimSpace(match[2])
		} else {
			complaints = append(complaints, fmt.Sprintf(
				"systemd ignores line %d: write NAME=value, with no `export` before it, in UTF-8 with no byte order mark", i+1))
		}
		line = ""
	}
	return environ, complaints
}

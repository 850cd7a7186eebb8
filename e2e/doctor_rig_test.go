package e2e

import (
	"regexp"
	"strings"
	"testing"

	"github.com/vkubelet/vkubelet/e2e/expect"
	"github.com/vkubelet/vkubelet/e2e/harness"
)

// doctorReport is the output of one run, with a finding and its advice in each entry.
type doctorReport struct {
	t        *testing.T
	text     string
	findings []string
}

// runDoctor holds every run to what is true of all: a failure has a fix and sets
// the exit code, and no key is printed.
func runDoctor(n *harness.Node, env ...string) doctorReport {
	n.T.Helper()
	cmd := n.Subcommand("doctor")
	cmd.Env = append(cmd.Env, env...)
	outcome := harness.Execute(n.T, cmd)
	r := doctorReport{t: n.T, text: outcome.Stdout + outcome.Stderr}
	r.findings = regexp.MustCompile(`(?m)^(ok  |warn|FAIL|skip)  .*(\n {27}\S.*)*`).FindAllString(outcome.Stdout, -1)
	code := 0
	for i, finding := range r.findings {
		r.findings[i] = strings.Join(strings.Fields(finding), " ")
		if strings.HasPrefix(finding, "FAIL") {
			code = 1
			expect.Contains(n.T, "a failure", finding, "  fix: ")
		}
	}
	expect.Equal(n.T, "exit code of\n"+r.text, outcome.Code, code)
	expect.Lacks(n.T, "the report", r.text, "PRIVATE KEY", "LS0tLS1CRUdJTi", "%!")
	n.T.Logf("doctor with %v:\n%s", env, r.text)
	return r
}

// has returns the finding that starts with start and holds all the parts.
func (r doctorReport) has(start string, parts ...string) string {
	r.t.Helper()
next:
	for _, finding := range r.findings {
		for _, part := range parts {
			if !strings.Contains(finding, part) {
				continue next
			}
		}
		if strings.HasPrefix(finding, start) {
			return finding
		}
	}
	r.t.Errorf("no finding %q with %q", start, parts)
	return ""
}

func (r doctorReport) healthy() doctorReport {
	r.t.Helper()
	expect.Lacks(r.t, "the report", r.text, "FAIL")
	return r
}

// followAdvice runs the kubectl commands that end a finding, as the administrator.
func followAdvice(n *harness.Node, finding string) {
	n.T.Helper()
	_, commands, ok := strings.Cut(finding, ": kubectl ")
	if !ok {
		n.T.Fatalf("no command in %q", finding)
	}
	for command := range strings.SplitSeq(commands, " && kubectl ") {
		n.Kubectl(strings.Fields(strings.ReplaceAll(command, "'", ""))...)
	}
}

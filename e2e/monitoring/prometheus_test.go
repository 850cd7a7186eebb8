package monitoring

import (
	"fmt"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/vkubelet/vkubelet/e2e/expect"
	"github.com/vkubelet/vkubelet/e2e/harness"
)

func TestPromtoolAcceptsTheAlertRules(t *testing.T) {
	t.Parallel()
	harness.Succeed(t, exec.Command(programs.Promtool, "check", "rules", "--lint-fatal", filepath.Join(deployDir, "alerts.yaml")))
	harness.Succeed(t, exec.Command(programs.Promtool, "test", "rules", filepath.Join(deployDir, "alerts_test.yaml")))
}

// startPrometheus scrapes the target every second, and evaluates the alert rules as often.
func startPrometheus(t *testing.T, target string) Prometheus {
	t.Helper()
	rules, err := filepath.Abs(filepath.Join(deployDir, "alerts.yaml"))
	expect.NoError(t, err)
	return StartPrometheus(t, programs.Prometheus, fmt.Sprintf(`
global: {scrape_interval: 1s, evaluation_interval: 1s}
rule_files: [%q]
scrape_configs: [{job_name: vkubelet, static_configs: [{targets: [%q]}]}]
`, rules, target))
}

func TestPrometheusFillsTheDashboardAndNoticesTrouble(t *testing.T) {
	t.Parallel()
	target := FreeAddress(t)
	n := harness.StartNode(t, "VKUBELET_METRICS_ADDR="+target)
	p := startPrometheus(t, target)

	// A rate needs a start between two scrapes of the histogram.
	for i, name := range []string{"first", "second"} {
		n.Run(n.Pod(name, harness.Idle))
		p.Await(t, fmt.Sprint("vkubelet_pod_start_duration_seconds_count == ", i+1))
	}
	queries, err := PanelQueries(deployDir)
	expect.NoError(t, err)
	expect.Equal(t, "the dashboard has queries", len(queries) > 0, true)
	variables := strings.NewReplacer("$instance", target, "$__rate_interval", "5m")
	for _, query := range queries {
		expr := variables.Replace(query.Expr)
		if slices.ContainsFunc(query.Metrics(), OfGateway) {
			expr = "absent(" + expr + ")" // No gateway runs here. Its own tests check the names.
		}
		p.Await(t, expr)
	}
	// An alert is in ALERTS while it is still pending.
	p.Await(t, "absent(ALERTS)")

	n.Proxy.Cut()
	p.Await(t, `ALERTS{alertname="VkubeletNodeNotReady"}`)
	p.Await(t, `ALERTS{alertname="VkubeletHeartbeatStale"}`)
	p.Await(t, `ALERTS{alertname="VkubeletAPIErrors"}`)
	n.Stop()
	p.Await(t, `ALERTS{alertname="VkubeletDown"}`)
}

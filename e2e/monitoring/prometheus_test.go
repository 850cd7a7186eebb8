package monitoring

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"net/url"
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

// prometheus is the address of a running one.
type prometheus string

// startPrometheus scrapes the target every second, and evaluates the alert rules as often.
func startPrometheus(t *testing.T, target string) prometheus {
	t.Helper()
	rules, err := filepath.Abs(filepath.Join(deployDir, "alerts.yaml"))
	expect.NoError(t, err)
	dir, address := t.TempDir(), fmt.Sprint("127.0.0.1:", freePort(t))
	config := write(t, dir, "prometheus.yaml", fmt.Appendf(nil, `
global: {scrape_interval: 1s, evaluation_interval: 1s}
rule_files: [%q]
scrape_configs: [{job_name: vkubelet, static_configs: [{targets: [%q]}]}]
`, rules, target))
	background(t, dir, programs.Prometheus, "--config.file="+config, "--storage.tsdb.path=data", "--web.listen-address="+address)
	return prometheus(address)
}

// hasData returns nil if the query gives at least one number.
func (p prometheus) hasData(ctx context.Context, expr string) error {
	req, err := http.NewRequestWithContext(ctx, http.MethodGet, "http://"+string(p)+"/api/v1/query?query="+url.QueryEscape(expr), nil)
	if err != nil {
		return err
	}
	response, err := http.DefaultClient.Do(req)
	if err != nil {
		return err
	}
	defer response.Body.Close()
	var reply struct {
		Error string
		Data  struct {
			Result []struct{ Value [2]json.RawMessage }
		}
	}
	if err := json.NewDecoder(response.Body).Decode(&reply); err != nil {
		return err
	}
	if reply.Error != "" {
		return errors.New(reply.Error)
	}
	for _, sample := range reply.Data.Result {
		if string(sample.Value[1]) != `"NaN"` {
			return nil
		}
	}
	return errors.New("no data")
}

func (p prometheus) await(t *testing.T, expr string) {
	t.Helper()
	expect.Eventually(t, expr, func(ctx context.Context) error { return p.hasData(ctx, expr) })
}

func TestPrometheusFillsTheDashboardAndNoticesTrouble(t *testing.T) {
	t.Parallel()
	target := fmt.Sprint("127.0.0.1:", freePort(t))
	n := harness.StartNode(t, "VKUBELET_METRICS_ADDR="+target)
	p := startPrometheus(t, target)

	// A rate needs a start between two scrapes of the histogram.
	for i, name := range []string{"first", "second"} {
		n.Run(n.Pod(name, harness.Idle))
		p.await(t, fmt.Sprint("vkubelet_pod_start_duration_seconds_count == ", i+1))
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
		p.await(t, expr)
	}
	// An alert is in ALERTS while it is still pending.
	p.await(t, "absent(ALERTS)")

	n.Proxy.Cut()
	p.await(t, `ALERTS{alertname="VkubeletNodeNotReady"}`)
	p.await(t, `ALERTS{alertname="VkubeletHeartbeatStale"}`)
	p.await(t, `ALERTS{alertname="VkubeletAPIErrors"}`)
	n.Stop()
	p.await(t, `ALERTS{alertname="VkubeletDown"}`)
}

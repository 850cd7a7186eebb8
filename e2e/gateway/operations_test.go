package gateway

import (
	"context"
	"errors"
	"regexp"
	"strings"
	"testing"

	"github.com/vkubelet/vkubelet/e2e/child"
	"github.com/vkubelet/vkubelet/e2e/expect"
	"github.com/vkubelet/vkubelet/e2e/harness"
	"github.com/vkubelet/vkubelet/e2e/monitoring"
	"github.com/vkubelet/vkubelet/kube/gateway"
)

func TestDoctorOnANodeBehindNAT(t *testing.T) {
	long(t)
	t.Parallel()
	n := site.NewContainerNode(t)
	doctor := func(env ...string) string {
		cmd := n.Subcommand("doctor")
		cmd.Env = append(cmd.Env, env...)
		report := harness.Execute(t, cmd).Stdout
		t.Logf("doctor with %v:\n%s", env, report)
		return strings.Join(strings.Fields(report), " ")
	}
	n.Start()

	var report string
	expect.Eventually(t, "a clean report", func(context.Context) error {
		if report = doctor(); !strings.Contains(report, "Failed: 0.") {
			return errors.New(report)
		}
		return nil
	})
	expect.Contains(t, "the report", report,
		"ok gateway it answers", "ok permission get, create pods/portforward in vkubelet-gateway",
		"ok gateway link "+n.Name+" is linked, and advertises", "ok serving certificate the cluster's CA vouches",
		"warn pod addresses", "run: kubectl get --raw /api/v1/nodes/"+n.Name+"/proxy/healthz")
	expect.Lacks(t, "the report", report, "host name", "warn permission", "open the port")

	expect.Contains(t, "with no gateway", doctor("VKUBELET_GATEWAY_NAMESPACE=absent"), "FAIL gateway the gateway is not installed", "skip logs and exec")
	// The node's own kubelet API speaks TLS, with another key.
	own := n.Object().Annotations[gateway.DirectAnnotation]
	expect.Contains(t, "with a wrong URL", doctor("VKUBELET_GATEWAY_URL="+own), "FAIL gateway cannot reach the gateway at "+own)
}

func TestAlertsAndDashboardNameOnlyGatewayMetricsThatAreServed(t *testing.T) {
	long(t)
	t.Parallel()
	const own = "127.0.0.1:10255"
	n := site.NewContainerNode(t, "VKUBELET_METRICS_ADDR="+own)
	n.Start()
	_, pod, err := site.Gateway(t.Context())
	expect.NoError(t, err)
	scrape := func(netns, address string) string {
		return harness.Execute(t, child.CommandIn(netns, "busybox", "wget", "-Y", "off", "-qO-", "http://"+address+"/metrics")).Stdout
	}
	served := scrape(n.Netns, own) + scrape("", pod.Status.PodIP+":10255")

	for _, read := range []func(string) ([]monitoring.Query, error){monitoring.AlertQueries, monitoring.PanelQueries} {
		queries, err := read("../../deploy")
		expect.NoError(t, err)
		for _, query := range queries {
			for _, name := range query.Metrics() {
				if monitoring.OfGateway(name) && !regexp.MustCompile(`(?m)^`+name+`[{ ]`).MatchString(served) {
					t.Errorf("%s uses %s, which neither the gateway nor the agent serves", query.Owner, name)
				}
			}
		}
	}
	expect.Contains(t, "the labels that the alerts select", served, `linked="false"`, `result="limit"`)
}

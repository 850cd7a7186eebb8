package e2e

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"testing"

	v1 "k8s.io/api/core/v1"
	rbacv1 "k8s.io/api/rbac/v1"
	"k8s.io/client-go/rest"
	stats "k8s.io/kubelet/pkg/apis/stats/v1alpha1"

	"github.com/vkubelet/vkubelet/e2e/controlplane"
	"github.com/vkubelet/vkubelet/e2e/expect"
	"github.com/vkubelet/vkubelet/e2e/harness"
)

func nodeProxyRule(verb string) rbacv1.PolicyRule {
	return rbacv1.PolicyRule{Verbs: []string{verb}, APIGroups: []string{""}, Resources: []string{"nodes/proxy"}}
}

func expectStatus(t *testing.T, who string, config *rest.Config, method, path string, want int) {
	t.Helper()
	if got, body := harness.Request(t, config, method, path); got != want {
		t.Errorf("%s %s as %s: got %d, want %d: %s", method, path, who, got, want, body)
	}
}

func TestAPIListsPodsAndIsHealthy(t *testing.T) {
	t.Parallel()
	n := harness.StartNode(t)
	pod := n.Run(n.Pod("listed", harness.Idle))
	expect.Equal(t, "/healthz", strings.TrimSpace(n.Fetch("/healthz")), "ok")
	var list v1.PodList
	expect.NoError(t, json.Unmarshal([]byte(n.Fetch("/pods")), &list))
	if len(list.Items) != 1 || list.Items[0].UID != pod.UID || list.Kind != "PodList" {
		t.Errorf("/pods is %v", list)
	}
}

func TestAPIAlwaysAuthenticatesAndAuthorises(t *testing.T) {
	t.Parallel()
	n := harness.StartNode(t)
	n.Run(n.Pod("guarded", harness.Idle))
	otherCA, err := controlplane.NewAuthority("cluster-ca")
	expect.NoError(t, err)
	pair, err := otherCA.Issue(controlplane.Admin())
	expect.NoError(t, err)
	otherCluster, badToken := n.Anonymous(), n.Anonymous()
	otherCluster.CertData, otherCluster.KeyData = pair.Cert, pair.Key
	badToken.BearerToken = "not-a-token"
	anonymous, noRights := n.Anonymous(), n.As(controlplane.User{Name: n.Name + "-nobody"})

	container := n.Name + "/guarded/main"
	for _, path := range []string{
		"/healthz", "/pods", "/stats/summary", "/metrics/resource", "/containerLogs/" + container,
		"/exec/" + container + "?command=true&output=1", "/attach/" + container + "?output=1", "/portForward/" + n.Name + "/guarded",
	} {
		expectStatus(t, "anonymous", anonymous, http.MethodGet, path, http.StatusUnauthorized)
		expectStatus(t, "another cluster's admin", otherCluster, http.MethodGet, path, http.StatusUnauthorized)
		expectStatus(t, "a bad token", badToken, http.MethodGet, path, http.StatusUnauthorized)
		expectStatus(t, "a user without rights", noRights, http.MethodGet, path, http.StatusForbidden)
	}

	n.Grant("system:serviceaccount:"+n.Name+":default", nodeProxyRule("get"))
	account := n.Anonymous()
	account.BearerToken = strings.TrimSpace(n.Kubectl("create", "token", "default"))
	expectStatus(t, "a service account", account, http.MethodGet, "/pods", http.StatusOK)
}

func TestAPIStreamsNeedTheCreateVerbWhateverTheMethod(t *testing.T) {
	t.Parallel()
	n := harness.StartNode(t)
	n.Run(n.Pod("guarded", harness.Idle))
	n.Grant(n.Name+"-reader", nodeProxyRule("get"))
	n.Grant(n.Name+"-creator", nodeProxyRule("create"))
	reader, creator := n.As(controlplane.User{Name: n.Name + "-reader"}), n.As(controlplane.User{Name: n.Name + "-creator"})

	container := n.Name + "/guarded/main"
	expectStatus(t, "a reader", reader, http.MethodGet, "/containerLogs/"+container, http.StatusOK)
	for _, path := range []string{
		"/exec/" + container + "?command=true&output=1", "/attach/" + container + "?output=1", "/portForward/" + n.Name + "/guarded",
	} {
		for _, method := range []string{http.MethodGet, http.MethodPost} {
			expectStatus(t, "a reader", reader, method, path, http.StatusForbidden)
			// Let in, and then refused because the request asks for no upgrade.
			expectStatus(t, "a creator", creator, method, path, http.StatusBadRequest)
		}
	}
}

func TestAPINamesABadParameter(t *testing.T) {
	t.Parallel()
	n := harness.StartNode(t)
	n.Run(n.Pod("asked", harness.Idle))
	admin := n.As(controlplane.Admin())
	logs := "/containerLogs/" + n.Name + "/asked/main?"
	for path, parameter := range map[string]string{
		logs + "tailLines=many":                    "tailLines",
		logs + "tailLines=-1":                      "tailLines",
		logs + "limitBytes=0":                      "limitBytes",
		logs + "sinceSeconds=-5":                   "sinceSeconds",
		logs + "sinceTime=yesterday":               "sinceTime",
		logs + "follow=perhaps":                    "follow",
		"/exec/" + n.Name + "/asked/main?output=1": "command",
	} {
		status, body := harness.Request(t, admin, http.MethodGet, path)
		expect.Equal(t, path, status, http.StatusBadRequest)
		expect.Contains(t, "the answer to "+path, body, parameter)
	}
	expectStatus(t, "admin", admin, http.MethodGet, "/containerLogs/"+n.Name+"/missing/main", http.StatusNotFound)
}

// An API server with --kubelet-certificate-authority verifies the node as this client does.
func TestPitfallX509IsAvoidedByAGivenServingPair(t *testing.T) {
	t.Parallel()
	n := harness.NewNode(t)
	pair, err := harness.Suite.Cluster.CA.Issue(controlplane.Node(n.Name), "127.0.0.1")
	expect.NoError(t, err)
	cert, key := filepath.Join(n.Dir, "serving.crt"), filepath.Join(n.Dir, "serving.key")
	expect.NoError(t, errors.Join(os.WriteFile(cert, pair.Cert, 0o600), os.WriteFile(key, pair.Key, 0o600)))
	n.Env = append(n.Env, "APISERVER_CERT_LOCATION="+cert, "APISERVER_KEY_LOCATION="+key)
	n.Start()
	verifying := n.As(controlplane.Admin())
	verifying.Insecure, verifying.CAData = false, harness.Suite.Cluster.CA.PEM
	expectStatus(t, "a verifying client", verifying, http.MethodGet, "/healthz", http.StatusOK)
}

func TestPitfallTopAndTheHPAGetRealFigures(t *testing.T) {
	t.Parallel()
	n := harness.StartNode(t)
	const held = 32 << 20
	n.Run(n.Pod("hungry", fmt.Sprintf(`held=$(head -c %d /dev/zero | tr '\0' x); note full yes; idle`, held)))
	n.Run(n.Pod("light", harness.Idle))
	n.Notes("full", 1)

	var summary stats.Summary
	expect.Eventually(t, "figures that tell the two pods apart", func(context.Context) error {
		body := n.Fetch("/stats/summary")
		expect.NoError(t, json.Unmarshal([]byte(body), &summary))
		memory := map[string]uint64{}
		for _, pod := range summary.Pods {
			if pod.Memory != nil && pod.Memory.WorkingSetBytes != nil {
				memory[pod.PodRef.Name] = *pod.Memory.WorkingSetBytes
			}
		}
		if memory["hungry"] < held || memory["light"] == 0 || memory["light"] >= memory["hungry"] {
			return errors.New(body)
		}
		return nil
	})
	expect.Equal(t, "node name", summary.Node.NodeName, n.Name)

	metrics := n.Fetch("/metrics/resource")
	container := fmt.Sprintf(`{container="main",namespace=%q,pod="hungry"}`, n.Name)
	pod := fmt.Sprintf(`{namespace=%q,pod="hungry"}`, n.Name)
	for series, floor := range map[string]float64{
		"node_cpu_usage_seconds_total": 0, "node_memory_working_set_bytes": held,
		"pod_cpu_usage_seconds_total" + pod: 0, "pod_memory_working_set_bytes" + pod: held,
		"container_cpu_usage_seconds_total" + container: 0, "container_memory_working_set_bytes" + container: held,
	} {
		// metrics-server drops a sample that has no timestamp.
		sample := regexp.MustCompile(`(?m)^` + regexp.QuoteMeta(series) + ` (\S+) \d+$`).FindStringSubmatch(metrics)
		if sample == nil {
			t.Fatalf("no sample of %s with a timestamp in:\n%s", series, metrics)
		}
		if value, err := strconv.ParseFloat(sample[1], 64); err != nil || value <= floor {
			t.Errorf("%s is %s, want more than %v", series, sample[1], floor)
		}
	}
}

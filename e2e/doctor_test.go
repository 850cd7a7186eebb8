package e2e

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	v1 "k8s.io/api/core/v1"
	rbacv1 "k8s.io/api/rbac/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/rest"

	"github.com/vkubelet/vkubelet/e2e/controlplane"
	"github.com/vkubelet/vkubelet/e2e/expect"
	"github.com/vkubelet/vkubelet/e2e/harness"
)

// snapshotTree maps each path to its mode, time of change and content.
func snapshotTree(t *testing.T, root string) map[string]string {
	t.Helper()
	tree := map[string]string{}
	expect.NoError(t, filepath.Walk(root, func(path string, info fs.FileInfo, err error) error {
		var content []byte
		if err == nil && info.Mode().IsRegular() {
			content, err = os.ReadFile(path)
		}
		if err == nil {
			tree[path] = fmt.Sprintf("%v %v %q", info.Mode(), info.ModTime(), content)
		}
		return err
	}))
	return tree
}

func editKubeconfig(n *harness.Node, edit func(*rest.Config)) string {
	n.T.Helper()
	config, err := harness.Suite.Cluster.Config(controlplane.Node(n.Name))
	expect.NoError(n.T, err)
	edit(config)
	path := filepath.Join(n.T.TempDir(), "kubeconfig")
	expect.NoError(n.T, controlplane.WriteKubeconfig(path, config))
	return "KUBECONFIG=" + path
}

func TestDoctorOnAHealthyNode(t *testing.T) {
	t.Parallel()
	n := harness.NewNode(t, "VKUBELET_PROVIDER=mock")
	r := runDoctor(n).healthy()
	r.has("ok state directory", "does not exist yet")
	r.has("ok version Kubernetes v1.")
	r.has("ok credentials system:node:" + n.Name)
	r.has("ok expiry", "valid until")
	r.has("ok permission list, watch pods", "spec.nodeName="+n.Name)
	r.has("skip permission", "bound pod")
	expect.Lacks(t, "what a mock node is said to need", r.text, "secrets")
	r.has("ok Node", "is free")
	expect.Equal(t, "the state directory exists", exists(n.StateDir()), false)

	n.Start()
	before := snapshotTree(t, n.StateDir())
	r = runDoctor(n, fmt.Sprint("KUBELET_PORT=", n.Object().Status.DaemonEndpoints.KubeletEndpoint.Port)).healthy()
	r.has("ok agent running")
	r.has("ok Node", "Ready")
	r.has("ok taint", providerKey+"=mock:NoSchedule")
	r.has("ok kubelet API")
	r.has("warn serving certificate", "--kubelet-certificate-authority", "VKUBELET_SERVING_CERT_CSR")
	r.has("skip logs and exec", "not established", "run: kubectl logs")
	// Only root can see which sockets the agent has.
	if exists("/proc/locks") && os.Geteuid() == 0 {
		r.has("ok kubelet port", "held by the running agent")
	}
	expect.Equal(t, "the running agent's state directory", snapshotTree(t, n.StateDir()), before)

	n.Stop()
	before = snapshotTree(t, n.StateDir())
	r = runDoctor(n).healthy()
	r.has("ok agent not running")
	r.has("warn Node", "not running", "systemctl start vkubelet")
	expect.Equal(t, "the state directory", snapshotTree(t, n.StateDir()), before)
}

func TestDoctorOnTheHost(t *testing.T) {
	t.Parallel()
	n := harness.NewNode(t)
	taken := harness.PortOf(harness.Listen(t))
	r := runDoctor(n, "VKUBELET_LOG_LEVEL=loud", "VKUBELET_PODS=abcdef.0123456789abcdef", "VKUBELET_ZONES=a", fmt.Sprint("KUBELET_PORT=", taken))
	r.has("FAIL configuration VKUBELET_LOG_LEVEL", "loud", "debug")
	r.has("FAIL configuration VKUBELET_PODS")
	r.has("warn configuration VKUBELET_ZONES", "to VKUBELET_ZONE")
	r.has("FAIL kubelet port", fmt.Sprint("process ", os.Getpid()), "set KUBELET_PORT")
	r.has("ok credentials")
	expect.Lacks(t, "the report", r.text, "0123456789abcdef")

	r = runDoctor(n, "KUBECONFIG="+n.Scratch("absent"), "VKUBELET_PROVIDER=container", "VKUBELET_OCI_RUNTIME="+n.Scratch("absent"))
	r.has("FAIL configuration KUBECONFIG", "does not exist")
	r.has("FAIL provider")
	expect.Lacks(t, "the report", r.text, "fix: no such file")
	r.has("skip API server")

	state := n.Scratch("")
	write := func(name, content string) {
		expect.NoError(t, os.WriteFile(filepath.Join(state, name), []byte(content), 0o600))
	}
	write("notes", "mine")
	runDoctor(n, "VKUBELET_STATE_DIR="+state).has("FAIL state directory", "notes", "fix: set VKUBELET_STATE_DIR")
	write("format", "99\n")
	runDoctor(n, "VKUBELET_STATE_DIR="+state).has("FAIL state directory", "99", "fix: run the newer release")
	write("format", "1\n")
	write("agent.json", `{"id":"a","node":"other","provider":"mock"}`)
	before := snapshotTree(t, state)
	runDoctor(n, "VKUBELET_STATE_DIR="+state).has("FAIL state directory", "fix: set VKUBELET_NODE_NAME=other")
	expect.Equal(t, "the folder", snapshotTree(t, state), before)

	if os.Geteuid() == 0 {
		// Another user's agent may be running, so neither its port nor its Node is blamed.
		expect.NoError(t, os.Chown(state, 1, 1))
		r = runDoctor(n, "VKUBELET_STATE_DIR="+state, fmt.Sprint("KUBELET_PORT=", taken))
		r.has("FAIL state directory", "owned by user 1")
		r.has("skip kubelet port")
		r.has("skip Node")

		expect.NoError(t, os.Mkdir(n.Scratch("closed"), 0o700))
		runDoctor(n, "VKUBELET_STATE_DIR="+n.Scratch("closed/new/state")).has("FAIL provider", "cannot reach", "chmod o+x")
	}
}

func TestDoctorOutlastsWhatHangs(t *testing.T) {
	t.Parallel()
	t.Run("server", func(t *testing.T) {
		t.Parallel()
		r := runDoctor(harness.NewNode(t), "VKUBELET_SERVER="+harness.Listen(t).Addr().String())
		r.has("FAIL API server", "no answer in time")
		r.has("ok expiry")
		r.has("skip permission")
	})
	t.Run("file", func(t *testing.T) {
		t.Parallel()
		n := harness.NewNode(t)
		expect.NoError(t, syscall.Mkfifo(n.Scratch("fifo"), 0o600))
		runDoctor(n, "KUBECONFIG="+n.Scratch("fifo")).has("FAIL configuration", "no answer")
	})
}

func TestDoctorOnServerAndCredentials(t *testing.T) {
	t.Parallel()
	n := harness.NewNode(t)
	stranger, err := controlplane.NewAuthority("stranger")
	expect.NoError(t, err)
	pair, err := stranger.Issue(controlplane.Node(n.Name))
	expect.NoError(t, err)
	closed := harness.Listen(t)
	expect.NoError(t, closed.Close())

	runDoctor(n, "VKUBELET_SERVER="+closed.Addr().String()).has("FAIL API server", "VKUBELET_SERVER")
	runDoctor(n, editKubeconfig(n, func(c *rest.Config) { c.CAData = stranger.PEM })).has("FAIL TLS", "unknown authority", "certificate-authority")
	runDoctor(n, editKubeconfig(n, func(c *rest.Config) { c.CertData, c.KeyData = pair.Cert, pair.Key })).has("FAIL credentials", "401")
	runDoctor(n, "VKUBELET_NODE_NAME=other").has("FAIL credentials", "set VKUBELET_NODE_NAME="+n.Name)

	n.ActAs(controlplane.User{Name: n.Name + "-user"})
	r := runDoctor(n)
	r.has("skip Node")
	for _, finding := range r.findings {
		if strings.HasPrefix(finding, "FAIL permission") {
			followAdvice(n, strings.ReplaceAll(finding, "vkubelet-", n.Name+"-"))
		}
	}
	expect.Eventually(t, "the grants", func(context.Context) error { return n.Subcommand("doctor").Run() })
	// What doctor asks for is enough to run a pod.
	n.Start()
	expect.Contains(t, "the pod's output", n.Output(n.Pod("granted", "echo hello")), "hello")
}

func TestDoctorOnTheNode(t *testing.T) {
	t.Parallel()
	n := harness.StartNode(t, "VKUBELET_PROVIDER=mock")
	runDoctor(n, "VKUBELET_STATE_DIR="+n.Scratch("second")).has("FAIL Node", "another agent", "VKUBELET_NODE_NAME")
	followAdvice(n, runDoctor(n, "VKUBELET_TAINT_EFFECT=NoExecute").has("warn taint"))
	runDoctor(n, "VKUBELET_TAINT_EFFECT=NoExecute").has("ok taint")

	other := harness.NewNode(t)
	_, err := n.Admin.CoreV1().Nodes().Create(t.Context(), &v1.Node{
		ObjectMeta: harness.Named(other.Name), Status: v1.NodeStatus{NodeInfo: v1.NodeSystemInfo{KubeletVersion: "v1.34.3"}},
	}, metav1.CreateOptions{})
	expect.NoError(t, err)
	runDoctor(other).has("FAIL Node", "belongs to a kubelet", "kubectl delete node "+other.Name)
}

func TestDoctorOnTheWayFromTheAPIServer(t *testing.T) {
	t.Parallel()
	n := harness.StartNode(t)
	n.SetSecret("secret", map[string]string{"key": "correct-horse"})
	pod := n.Pod("idle", "echo pod-output; exec sleep 1000")
	harness.Mount(pod, "secret", harness.SecretVolume("secret"))
	n.Run(pod)

	r := runDoctor(n).healthy()
	r.has("ok permission get, list, watch secrets (secret) in " + n.Name)
	r.has("ok permission create serviceaccounts/token (default)")
	followAdvice(n, r.has("skip logs and exec", "kubectl logs -n "+n.Name+" idle"))

	n.Grant(controlplane.Node(n.Name).Name, rbacv1.PolicyRule{Verbs: []string{"get"}, APIGroups: []string{""}, Resources: []string{"pods/log"}})
	expect.Eventually(t, "the grant", func(context.Context) error {
		if r = runDoctor(n); !strings.Contains(r.text, "the API server reaches the node") {
			return errors.New(r.text)
		}
		return nil
	})
	r.healthy().has("ok logs and exec")
	expect.Lacks(t, "the report", r.text, "correct-horse", "pod-output")

	// As on k3s, where the API server's client certificate has an authority of its own.
	stranger, err := controlplane.NewAuthority("stranger")
	expect.NoError(t, err)
	expect.NoError(t, os.WriteFile(n.Scratch("ca.crt"), stranger.PEM, 0o600))
	n.Stop()
	n.Env = append(n.Env, "APISERVER_CA_CERT_LOCATION="+n.Scratch("ca.crt"))
	n.Launch()
	expect.Eventually(t, "the 401", func(context.Context) error {
		if r = runDoctor(n); !strings.Contains(r.text, "(401)") {
			return errors.New(r.text)
		}
		return nil
	})
	r.has("FAIL logs and exec", "APISERVER_CA_CERT_LOCATION")
}

func TestDoctorOnAServingCSR(t *testing.T) {
	t.Parallel()
	n := harness.StartNode(t, "VKUBELET_PROVIDER=mock", "VKUBELET_SERVING_CERT_CSR=true")
	n.AwaitLog("kubectl certificate approve")
	followAdvice(n, runDoctor(n).has("FAIL CSR", "waits for approval"))
	expect.Lacks(t, "the report", runDoctor(n).text, "waits for approval")
}

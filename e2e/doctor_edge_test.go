package e2e

import (
	"errors"
	"os"
	"path/filepath"
	"runtime"
	"strings"
	"testing"

	v1 "k8s.io/api/core/v1"

	"github.com/vkubelet/vkubelet/e2e/expect"
	"github.com/vkubelet/vkubelet/e2e/harness"
)

func TestDoctorListsWhatWouldNotComeBackOffline(t *testing.T) {
	t.Parallel()
	n := harness.StartNode(t)
	n.SetSecret("vault", map[string]string{"word": "sesame"})
	pods := map[string]*v1.Pod{}
	for _, name := range []string{"stays", "moves", "secretive", "once"} {
		pod := n.Pod(name, harness.Idle)
		pod.Spec.RestartPolicy = v1.RestartPolicyAlways
		pod.Spec.Tolerations = []v1.Toleration{{Key: v1.TaintNodeUnreachable, Operator: v1.TolerationOpExists}}
		pods[name] = pod
	}
	pods["moves"].Spec.Tolerations = nil
	pods["once"].Spec.RestartPolicy = v1.RestartPolicyNever
	harness.Mount(pods["secretive"], "vault", harness.SecretVolume("vault"))
	for name, pod := range pods {
		pods[name] = n.Create(pod)
	}
	for _, pod := range pods {
		n.Await(pod, "be Ready", harness.Ready)
	}
	n.Output(n.Pod("finished", "true"))
	check := func(r doctorReport, which string) {
		t.Helper()
		r.has("ok offline pods 1 of 4 " + which + " would come back")
		r.has("warn offline pods 1 of 4 "+which, v1.TaintNodeUnreachable, n.Name+"/moves", "fix: ", "VKUBELET_OFFLINE_PODS=all")
		r.has("warn offline pods", "vault", n.Name+"/secretive", "fix: set VKUBELET_OFFLINE_SECRETS=true")
		r.has("warn offline pods", "Never", n.Name+"/once")
		expect.Lacks(t, "the report", r.text, "/stays", "/finished", "sesame", "offline key")
	}
	check(runDoctor(n).healthy(), "pods")

	n.Stop()
	n.Proxy.Cut()
	folder := filepath.Join(n.StateDir(), "offline")
	before := snapshotTree(t, folder)
	check(runDoctor(n), "last known pods")
	runDoctor(n, "VKUBELET_OFFLINE_PODS=all").has("ok offline pods 2 of 4")
	runDoctor(n, "VKUBELET_OFFLINE_PODS=none").has("ok offline pods only static pods")

	credentials := t.TempDir()
	keeping := []string{"VKUBELET_OFFLINE_SECRETS=true", "CREDENTIALS_DIRECTORY=" + credentials}
	runDoctor(n, keeping...).has("FAIL offline key", "vkubelet.offline-key", "fix: run `sudo vkubelet offline-key")
	expect.NoError(t, os.WriteFile(filepath.Join(credentials, "vkubelet.offline-key"), []byte(strings.Repeat("k", 32)), 0o600))
	runDoctor(n, keeping...).has("ok offline key")
	expect.Equal(t, "the last known pods", snapshotTree(t, folder), before)
}

func TestDoctorOnANodeWithOnlyStaticPods(t *testing.T) {
	t.Parallel()
	n, folder := harness.NewNode(t), t.TempDir()
	manifest := func(name, more string) []byte {
		return []byte("{apiVersion: v1, kind: Pod, metadata: {name: " + name + "}, spec: {containers: [{name: main, image: none, command: [sh]" + more + "}]}}")
	}
	expect.NoError(t, errors.Join(
		os.WriteFile(filepath.Join(folder, "good.yaml"), manifest("good", ""), 0o600),
		os.WriteFile(filepath.Join(folder, "refused.yaml"), manifest("refused", ", securityContext: {privileged: true}"), 0o600),
		os.WriteFile(filepath.Join(folder, "bad.yaml"), []byte("kind: ["), 0o600),
	))
	r := runDoctor(n, "KUBECONFIG=", "VKUBELET_STATIC_POD_PATH="+folder).healthy()
	r.has("warn credentials", "only its static pods", "VKUBELET_TOKEN")
	r.has("skip API server")
	r.has("ok static pods 1 in", "default/good-"+n.Name)
	r.has("warn static pods", "bad.yaml")
	r.has("warn static pods", "default/refused-"+n.Name, "privileged")
	r.has("ok offline pods 1 of 1")
	late := n.Scratch("kubeconfig")
	runDoctor(n, "KUBECONFIG="+late, "VKUBELET_STATIC_POD_PATH="+folder).healthy().has("warn credentials", "write "+late)
	expect.Equal(t, "the state directory exists", exists(n.StateDir()), false)
}

func TestDoctorMissesTheNetworkAddOnBeforeTheNodeJoins(t *testing.T) {
	t.Parallel()
	if runtime.GOOS != "linux" {
		t.Skip("the container provider needs Linux")
	}
	n, configs, plugins := harness.NewNode(t), t.TempDir(), t.TempDir()
	n.Proxy.Cut()
	n.Env = append(n.Env, "VKUBELET_PROVIDER=container", "VKUBELET_CNI_CONF_DIR="+configs, "VKUBELET_CNI_BIN_DIR="+plugins,
		"KUBECONFIG=", "VKUBELET_SERVER="+n.Proxy.Address, "VKUBELET_TOKEN=abcdef.0123456789abcdef", "VKUBELET_CA_CERT_HASH=sha256:"+strings.Repeat("0", 64))
	r := runDoctor(n)
	r.has("warn pod network no CNI configuration in "+configs, "fix: install the cluster's network add-on, or set VKUBELET_POD_NETWORK=bridge")
	r.has("warn pod network no CNI plugin in "+plugins, "fix: install")
	expect.Lacks(t, "the report on a bridge", runDoctor(n, "VKUBELET_POD_NETWORK=bridge").text, "pod network")

	expect.NoError(t, os.WriteFile(filepath.Join(configs, "10-mesh.conflist"), []byte(`{"cniVersion": "1.0.0", "name": "mesh", "plugins": [{"type": "weft"}]}`), 0o600))
	runDoctor(n).has("warn pod network", "10-mesh.conflist", "weft", "VKUBELET_POD_NETWORK=bridge")
	expect.NoError(t, os.WriteFile(filepath.Join(plugins, "weft"), nil, 0o700))
	runDoctor(n).has("ok pod network")
}

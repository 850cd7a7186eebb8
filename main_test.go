package main

import (
	"io"
	"net/url"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"

	"github.com/vkubelet/vkubelet/agent"
	"github.com/vkubelet/vkubelet/agent/statedir"
	"github.com/vkubelet/vkubelet/provider/container"
	"github.com/vkubelet/vkubelet/provider/container/dns"
	"github.com/vkubelet/vkubelet/provider/container/evict"
	"github.com/vkubelet/vkubelet/provider/container/image"
	"github.com/vkubelet/vkubelet/provider/container/network"
	"github.com/vkubelet/vkubelet/provider/supervisor"
	"github.com/vkubelet/vkubelet/provider/supervisor/crilog"
)

func TestCommandLine(t *testing.T) {
	for _, tc := range []struct {
		args           string
		environ        map[string]string
		code           int
		stdout, stderr string
	}{
		{args: "version", stdout: "vkubelet " + buildVersion()},
		{args: "providers", stdout: "mock "},
		{args: "help", stdout: "providers"},
		{args: "rnu", code: 2, stderr: `unknown command "rnu"`},
		{args: "help rnu", code: 2, stderr: "rnu"},
		{args: "run now", code: 2, stderr: `run takes no arguments, but got "now"`},
		{args: "--provider mock", code: 2, stderr: "settings are environment variables"},
		{args: "run --provider mock", code: 2, stderr: "settings are environment variables"},
		{args: "", code: 2, stderr: "VKUBELET_PROVIDER is not set"},
		{args: "run", environ: map[string]string{"VKUBELET_PROVIDR": "mock"}, code: 2, stderr: "variable=VKUBELET_PROVIDR didYouMean=VKUBELET_PROVIDER"},
	} {
		var stdout, stderr strings.Builder
		code := execute(strings.Fields("vkubelet "+tc.args), tc.environ, &stdout, &stderr)
		if code != tc.code || !strings.Contains(stdout.String(), tc.stdout) || !strings.Contains(stderr.String(), tc.stderr) {
			t.Errorf("vkubelet %s: exit code %d, stdout %q, stderr %q; want %d, %q, %q", tc.args, code, &stdout, &stderr, tc.code, tc.stdout, tc.stderr)
		}
	}
}

func TestEveryAllowedProviderIsBuiltIn(t *testing.T) {
	var names []string
	for _, kind := range providerKinds() {
		names = append(names, string(kind.name))
	}
	if v := agent.Variables()[0]; v.Allowed != strings.Join(names, ", ") {
		t.Errorf("%s allows %q, but main has %q", v.Name, v.Allowed, names)
	}
}

func containerEnviron(t *testing.T) map[string]string {
	t.Helper()
	kubeconfig := filepath.Join(t.TempDir(), "kubeconfig")
	const content = `{current-context: c, contexts: [{name: c, context: {cluster: k}}], clusters: [{name: k, cluster: {server: "https://127.0.0.1:1"}}]}`
	if err := os.WriteFile(kubeconfig, []byte(content), 0o600); err != nil {
		t.Fatal(err)
	}
	return map[string]string{
		"VKUBELET_PROVIDER": "container", "VKUBELET_NODE_NAME": "edge", "KUBECONFIG": kubeconfig,
		"VKUBELET_STATE_DIR": filepath.Join(t.TempDir(), "state"), "HOME": "/home/u",
	}
}

func TestContainerOptions(t *testing.T) {
	environ := containerEnviron(t)
	environ["VKUBELET_POD_NETWORK"], environ["VKUBELET_REGISTRY_MIRRORS"] = "bridge", "lab=mirror.example/cache"
	config, err := agent.LoadConfig(environ)
	if err != nil {
		t.Fatal(err)
	}
	want := container.Options{
		LogDir: "/var/log/pods", SeccompDir: "/var/lib/kubelet/seccomp", PodPIDs: 4096,
		Reserved: v1.ResourceList{v1.ResourceCPU: resource.MustParse("100m"), v1.ResourceMemory: resource.MustParse("128Mi")},
		Images: image.Options{
			MaxSize:      100 << 30,
			DockerConfig: "/home/u/.docker/config.json",
			Mirrors:      []image.Mirror{{Registry: "lab", URL: &url.URL{Scheme: "https", Host: "mirror.example", Path: "/cache"}}},
		},
		Network:    network.Options{Bridge: true, ConfDir: "/etc/cni/net.d"},
		DNS:        dns.Options{ClusterDomain: "cluster.local"},
		Eviction:   evict.Thresholds{MemoryBytes: 100 << 20, DiskPercent: 10, Transition: 5 * time.Minute},
		Supervisor: supervisor.Options{Logs: crilog.Limits{MaxSize: 10 << 20, MaxFiles: 5}, MaxBackOff: 5 * time.Minute},
	}
	if diff := cmp.Diff(want, containerOptions(config)); diff != "" {
		t.Errorf("-want +got:\n%s", diff)
	}
}

func TestUnfitHostIsRefusedBeforeAnythingIsMade(t *testing.T) {
	environ := containerEnviron(t)
	environ["VKUBELET_OCI_RUNTIME"] = "/no/such/runtime"
	var out strings.Builder
	if code := execute([]string{"vkubelet"}, environ, &out, &out); code != exitUsage || !strings.Contains(out.String(), "the container provider") {
		t.Errorf("exit code %d, output %q", code, &out)
	}
	if _, err := os.Stat(environ["VKUBELET_STATE_DIR"]); !os.IsNotExist(err) {
		t.Errorf("the state directory was made: %v", err)
	}
}

func TestResetNeedsOnlyTheStateDirectory(t *testing.T) {
	dir := t.TempDir()
	state, err := statedir.Open(dir, statedir.Tenant{Node: "edge", Provider: "mock"})
	if err != nil {
		t.Fatal(err)
	}
	if err := state.Bind(); err != nil {
		t.Fatal(err)
	}
	wantReset := func(wantCode int, want string) {
		t.Helper()
		var out strings.Builder
		code := execute([]string{"vkubelet", "reset"}, map[string]string{"VKUBELET_STATE_DIR": dir}, &out, &out)
		if code != wantCode || !strings.Contains(out.String(), want) {
			t.Errorf("exit code %d, output %q; want %d, %q", code, &out, wantCode, want)
		}
	}
	wantReset(exitFailure, "stop it first")
	if err := state.Close(); err != nil {
		t.Fatal(err)
	}
	wantReset(0, "kubectl delete node edge")
	wantReset(0, "Nothing to reset")
}

func TestCommandsByHandSeeTheServicesSettings(t *testing.T) {
	path := filepath.Join(t.TempDir(), "vkubelet.env")
	if err := os.WriteFile(path, []byte("VKUBELET_PROVIDER=mock\nVKUBELET_ZONE=file\nVKUBELET_REGION=file\n"), 0o600); err != nil {
		t.Fatal(err)
	}
	merged := withServiceSettings(map[string]string{"VKUBELET_ZONE": "shell", "KUBECONFIG": "/admin"}, path, io.Discard)
	if got := merged["VKUBELET_ZONE"] + " " + merged["VKUBELET_REGION"] + merged["KUBECONFIG"]; got != "shell file" {
		t.Errorf("zone and region come from %s", got)
	}
	if alone := withServiceSettings(map[string]string{"VKUBELET_PROVIDER": "process"}, path, io.Discard); len(alone) != 1 {
		t.Errorf("an environment that names a provider got %v", alone)
	}
}

func TestDoctorChecksTheTelemetrySettingsToo(t *testing.T) {
	var out strings.Builder
	environ := map[string]string{
		"VKUBELET_PROVIDER": "mock", "VKUBELET_STATE_DIR": t.TempDir(), "KUBECONFIG": "/no/such/file",
		"KUBELET_PORT": "0", "VKUBELET_METRICS_ADDR": "off", "OTEL_TRACES_EXPORTER": "zipkin",
	}
	if code := execute([]string{"vkubelet", "doctor"}, environ, &out, io.Discard); code != exitFailure || !strings.Contains(out.String(), "OTEL_TRACES_EXPORTER") {
		t.Errorf("exit code %d after:\n%s", code, &out)
	}
}

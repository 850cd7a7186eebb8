package main

import (
	"io"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"testing"

	"github.com/vkubelet/vkubelet/agent/statedir"
)

func TestCommandLine(t *testing.T) {
	for _, tc := range []struct {
		args           string
		environ        map[string]string
		code           int
		stdout, stderr string
	}{
		{args: "version", stdout: "vkubelet devel"},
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
		code := program().Run(strings.Fields("vkubelet "+tc.args), tc.environ, &stdout, &stderr)
		if code != tc.code || !strings.Contains(stdout.String(), tc.stdout) || !strings.Contains(stderr.String(), tc.stderr) {
			t.Errorf("vkubelet %s: exit code %d, stdout %q, stderr %q; want %d, %q, %q", tc.args, code, &stdout, &stderr, tc.code, tc.stdout, tc.stderr)
		}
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

func TestUnfitHostIsRefusedBeforeAnythingIsMade(t *testing.T) {
	environ := containerEnviron(t)
	environ["VKUBELET_OCI_RUNTIME"] = "/no/such/runtime"
	var out strings.Builder
	if code := program().Run([]string{"vkubelet"}, environ, &out, &out); code != 2 || !strings.Contains(out.String(), "the container provider") {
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
		code := program().Run([]string{"vkubelet", "reset"}, map[string]string{"VKUBELET_STATE_DIR": dir}, &out, &out)
		if code != wantCode || !strings.Contains(out.String(), want) {
			t.Errorf("exit code %d, output %q; want %d, %q", code, &out, wantCode, want)
		}
	}
	wantReset(1, "stop it first")
	if err := state.Close(); err != nil {
		t.Fatal(err)
	}
	wantReset(0, "kubectl delete node edge")
	wantReset(0, "Nothing to reset")
}

func TestDoctorChecksTheTelemetrySettingsToo(t *testing.T) {
	var out strings.Builder
	environ := map[string]string{
		"VKUBELET_PROVIDER": "mock", "VKUBELET_STATE_DIR": t.TempDir(), "KUBECONFIG": "/no/such/file",
		"KUBELET_PORT": "0", "VKUBELET_METRICS_ADDR": "off", "OTEL_TRACES_EXPORTER": "zipkin",
	}
	if code := program().Run([]string{"vkubelet", "doctor"}, environ, &out, io.Discard); code != 1 || !strings.Contains(out.String(), "OTEL_TRACES_EXPORTER") {
		t.Errorf("exit code %d after:\n%s", code, &out)
	}
}

func TestAdmissionPolicyLetsEveryProviderRegisterItsWebhook(t *testing.T) {
	policy, err := os.ReadFile("deploy/kubernetes/admission.yaml")
	if err != nil {
		t.Fatal(err)
	}
	for _, kind := range program().Kinds {
		if !strings.Contains(string(policy), strconv.Quote(kind.Name)) {
			t.Errorf("the policy does not name the provider %s", kind.Name)
		}
	}
}

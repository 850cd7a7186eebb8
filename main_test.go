package main

import (
	"strings"
	"testing"

	"github.com/vkubelet/vkubelet/agent"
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

package cli

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/vkubelet/vkubelet/agent/statedir"
	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/mock"
)

// run returns a program's exit code and all its output.
func run(kinds []provider.Kind, environ map[string]string, args string) (int, string) {
	var out strings.Builder
	code := Program{Version: "1.2.3", Kinds: kinds}.Run(strings.Fields("/bin/agent "+args), environ, &out, &out)
	return code, out.String()
}

// neverOpens is embedded in settings that only get as far as being read.
type neverOpens struct{}

func (neverOpens) Open(context.Context, provider.Host) (provider.Provider, error) {
	return nil, errors.New("opened")
}

type farmSettings struct {
	neverOpens
	Address string `env:"VKUBELET_FARM_ADDRESS,required" doc:"Where the farm is."`
	Key     string `env:"FARM_KEY" secret:"true"`
	Rigs    uint   `env:"VKUBELET_FARM_RIGS" envDefault:"2" max:"8"`
}

func (s *farmSettings) CheckBackend(context.Context) error {
	return fmt.Errorf("%s does not answer", s.Address)
}

func farm() provider.Kind {
	return provider.Kind{Name: "farm", Summary: "renders", Settings: func() provider.Settings { return new(farmSettings) }}
}

// offline is a valid environment whose API server is not there, with NAME=value settings on top.
func offline(t *testing.T, settings ...string) map[string]string {
	t.Helper()
	kubeconfig := filepath.Join(t.TempDir(), "kubeconfig")
	const content = `{current-context: c, contexts: [{name: c, context: {cluster: k}}], clusters: [{name: k, cluster: {server: "https://127.0.0.1:1"}}]}`
	if err := os.WriteFile(kubeconfig, []byte(content), 0o600); err != nil {
		t.Fatal(err)
	}
	environ := map[string]string{"KUBECONFIG": kubeconfig, "VKUBELET_STATE_DIR": t.TempDir(), "KUBELET_PORT": "0", "VKUBELET_METRICS_ADDR": "off"}
	for _, setting := range settings {
		name, value, _ := strings.Cut(setting, "=")
		environ[name] = value
	}
	return environ
}

func TestAProviderOfOnesOwnGetsEveryCommand(t *testing.T) {
	const address = "VKUBELET_FARM_ADDRESS=barn"
	for _, tc := range []struct {
		args     string
		settings []string
		code     int
		want     []string
	}{
		{args: "version", want: []string{"agent 1.2.3 ("}},
		{args: "providers", want: []string{"farm       renders\n"}},
		{args: "pods --namespace shop", code: exitFailure, want: []string{"agent: no agent is running in the state directory"}},
		{args: "exec web -- kubectl --kubeconfig x", code: exitFailure, want: []string{"agent: no agent is running"}},
		{args: "-n shop logs web", code: exitFailure, want: []string{"agent: no agent is running"}},
		{args: "--namespace=shop pods -o xml", code: exitUsage, want: []string{"allowed: json"}},
		{args: "__complete -n shop pods -o y", want: []string{"yaml\n"}},
		{args: "help logs", want: []string{"agent logs POD [CONTAINER]", "-f, --follow"}},
		{args: "images import -h", want: []string{"agent images import FILE...", "--name"}},
		{args: "__complete offline-key --r", want: []string{"--remove\tremove the"}},
		{args: "__complete help do", want: []string{"doctor\tcheck the"}},
		{args: "config", settings: []string{address, "FARM_KEY=hunter2"}, want: []string{
			"VKUBELET_PROVIDER=farm  (not set)", "# The farm provider\n\nVKUBELET_FARM_RIGS=", "\nVKUBELET_FARM_ADDRESS=barn\n    Where the farm is.\n    Default: required\n",
			"FARM_KEY=(hidden)\n", "VKUBELET_FARM_RIGS=2  (not set)",
		}},
		{args: "run", settings: []string{"VKUBELET_FARM_RIGS=9", "VKUBELET_FARM_ADDRESSS=barn"}, code: exitUsage, want: []string{
			"VKUBELET_FARM_ADDRESS is not set: the farm provider needs it", `VKUBELET_FARM_RIGS="9": too large; allowed: a whole number, at most 8`,
			"didYouMean=VKUBELET_FARM_ADDRESS",
		}},
		{args: "run", settings: []string{"VKUBELET_PROVIDER=mock"}, code: exitUsage, want: []string{"unknown value; allowed: farm"}},
		{args: "run", settings: []string{address, "VKUBELET_FEATURE_GATES=Routes=true", "VKUBELET_NODE_COUNT=2"}, code: exitUsage, want: []string{
			"Routes is for a provider that this program lacks", "serves more than one Node",
		}},
		{args: "doctor", settings: []string{address}, code: exitFailure, want: []string{"node virtual-kubelet, with the farm provider", "barn does not answer"}},
		{args: "doctor --trial", settings: []string{address}, code: exitFailure, want: []string{"the farm provider has none"}},
		{args: "doctor", code: exitFailure, want: []string{"VKUBELET_FARM_ADDRESS has to be put right first"}},
	} {
		code, out := run([]provider.Kind{farm()}, offline(t, tc.settings...), tc.args)
		for _, want := range tc.want {
			if code != tc.code || !strings.Contains(out, want) || strings.Contains(out, "hunter2") {
				t.Errorf("%s with %q: want exit code %d, %q and no secret; got %d after:\n%s", tc.args, tc.settings, tc.code, want, code, out)
			}
		}
	}
}

func TestOnlyTheChosenProvidersSettingsAreRequired(t *testing.T) {
	if code, out := run([]provider.Kind{farm(), mock.Kind()}, offline(t, "VKUBELET_PROVIDER=mock"), "config"); code != 0 {
		t.Errorf("exit code %d after:\n%s", code, out)
	}
}

func TestMistakesInTheKindsAreNamed(t *testing.T) {
	type clashing struct {
		neverOpens
		Name string `env:"DEFAULT_NODE_NAME"`
	}
	type rival struct {
		neverOpens
		Key string `env:"FARM_KEY"`
	}
	with := func(settings provider.Settings) provider.Kind {
		return provider.Kind{Name: "other", Settings: func() provider.Settings { return settings }}
	}
	shadowing := farm()
	shadowing.Commands = []provider.Command{{Name: "doctor", Run: func([]string, func() (string, error)) int { return 0 }}}
	for want, kinds := range map[string][]provider.Kind{
		"lists no provider":                    nil,
		"two providers are named farm":         {farm(), farm()},
		`"My Farm" cannot name a provider`:     {{Name: "My Farm"}},
		"has no Settings":                      {{Name: "farm"}},
		"is not a pointer to a struct":         {with(neverOpens{})},
		"DEFAULT_NODE_NAME is declared twice":  {with(new(clashing))},
		"cli.farmSettings.Key and by cli.riva": {farm(), with(new(rival))},
		"has a command named doctor":           {shadowing},
	} {
		if code, out := run(kinds, nil, "version"); code != exitFailure || !strings.Contains(out, want) {
			t.Errorf("exit code %d after %q, want %q", code, out, want)
		}
	}
}

func TestHiddenCommandsGetTheirArgumentsUnparsed(t *testing.T) {
	var got string
	kind := farm()
	kind.Commands = []provider.Command{{Name: "helper", Run: func(args []string, stateDir func() (string, error)) int {
		dir, err := stateDir()
		got = fmt.Sprintln(args, dir, err)
		return 7
	}}}
	code, _ := run([]provider.Kind{kind}, map[string]string{"VKUBELET_STATE_DIR": "/state", "VKUBELET_PODS": "wrong"}, "helper --nodename -h")
	if want := "[--nodename -h] /state <nil>\n"; code != 7 || got != want {
		t.Errorf("exit code %d with %q, want 7 with %q", code, got, want)
	}
	if _, help := run([]provider.Kind{kind}, nil, "help"); strings.Contains(help, "helper") {
		t.Errorf("the command is not hidden:\n%s", help)
	}
}

func TestResetLeavesTheStateOfAProviderThatIsNotListed(t *testing.T) {
	dir := t.TempDir()
	state, err := statedir.Open(dir, statedir.Tenant{Node: "edge", Provider: "container"})
	if err == nil {
		err = errors.Join(state.Bind(), state.Close())
	}
	if err != nil {
		t.Fatal(err)
	}
	code, out := run([]provider.Kind{farm()}, map[string]string{"VKUBELET_PROVIDER": "farm", "VKUBELET_STATE_DIR": dir}, "reset")
	if left, _ := os.ReadDir(dir); code != exitFailure || !strings.Contains(out, "which this program lacks") || len(left) == 0 {
		t.Errorf("exit code %d after %q, with %d files left", code, out, len(left))
	}
}

func TestNoProviderIsLinkedUnlessListed(t *testing.T) {
	out, err := exec.Command("go", "list", "-deps", ".").Output()
	if err != nil || !strings.Contains(string(out), "vkubelet/provider\n") {
		t.Fatalf("go list gave no dependencies: %v", err)
	}
	for path := range strings.FieldsSeq(string(out)) {
		if _, name, ok := strings.Cut(path, "vkubelet/provider/"); ok && !slices.Contains([]string{"podspec", "records", "setting", "tunnel", "tunnel/portforward", "unixsocket"}, name) {
			t.Errorf("every program would link %s", path)
		}
	}
}

func TestAProgramKeepsToItsOwnDirectoriesAndName(t *testing.T) {
	environ := offline(t, "VKUBELET_PROVIDER=farm", "HOME=/home/u")
	delete(environ, "VKUBELET_STATE_DIR")
	for name, dir := range map[string]string{"": "vkubelet-farm", "barn": "barn"} {
		for command, want := range map[string]string{"config": "/" + dir + "  (not set)", "help reset": "/etc/" + dir + "/" + dir + ".env"} {
			var out strings.Builder
			// The file's name decides no path, even if it is that of the stock program.
			Program{Name: name, Kinds: []provider.Kind{mock.Kind(), farm()}}.Run(strings.Fields("/bin/vkubelet "+command), environ, &out, &out)
			if got := out.String(); !strings.Contains(got, want) || strings.Contains(got, "/var/lib/vkubelet ") {
				t.Errorf("%s of the program %q: want %q and no stock path in:\n%s", command, name, want, got)
			}
		}
	}
	if _, out := run([]provider.Kind{farm()}, offline(t), "doctor"); !strings.HasPrefix(out, "agent 1.2.3\n") {
		t.Errorf("doctor does not name the program:\n%s", out)
	}
}

func TestAnotherProvidersVariableGetsNoSuggestion(t *testing.T) {
	for _, command := range []string{"run", "doctor"} {
		_, out := run([]provider.Kind{farm()}, offline(t, "VKUBELET_PLUGIN_URL=https://host"), command)
		if !strings.Contains(out, "VKUBELET_PLUGIN_URL") || strings.Contains(out, "didYouMean") || strings.Contains(out, "rename it") {
			t.Errorf("%s: want a warning with no suggestion in:\n%s", command, out)
		}
	}
}

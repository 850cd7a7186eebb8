package cli

import (
	"cmp"
	"flag"
	"fmt"
	"os"
	"slices"
	"strings"
	"testing"

	"k8s.io/klog/v2"

	"github.com/vkubelet/vkubelet/agent/config"
	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/mock"
)

var update = flag.Bool("update", false, "rewrite docs/upstream-flags.md")

func TestUpstreamFlagsAreAnsweredWithoutTheirValues(t *testing.T) {
	for _, known := range upstreamFlags() {
		for _, name := range known.names {
			for _, form := range []string{"--%s=hunter2", "--%s hunter2", "-%s hunter2", "--%s", "run --%s=hunter2", "--%s hunter2 doctor", "--unknown=hunter2 --%s"} {
				args := fmt.Sprintf(form, name)
				code, out := run([]provider.Kind{mock.Kind()}, nil, args)
				if code != exitUsage || !strings.Contains(out, "--"+name+": ") || !strings.Contains(out, cmp.Or(known.variable, known.note)) || strings.Contains(out, "hunter2") {
					t.Errorf("%s: exit code %d after %q", args, code, out)
				}
			}
		}
	}
}

func TestEveryUpstreamFlagOfACommandLineIsAnswered(t *testing.T) {
	_, got := run([]provider.Kind{mock.Kind()}, nil, "--nodename os --disable-taint --nodename=b --no-verify-clients")
	const want = `agent: settings are environment variables, not flags. In place of virtual-kubelet's:
  --nodename: set VKUBELET_NODE_NAME
  --disable-taint: set VKUBELET_DISABLE_TAINT (true registers the Node without the taint)
  --no-verify-clients: leave it out: the kubelet API always authenticates its clients
`
	if got != want {
		t.Errorf("got:\n%swant:\n%s", got, want)
	}
}

func TestKlogFlagsAreKnownAndShortVStillMeansVersion(t *testing.T) {
	flags := flag.NewFlagSet("klog", flag.ContinueOnError)
	klog.InitFlags(flags)
	flags.VisitAll(func(f *flag.Flag) {
		if advice := adviseOnUpstreamFlags([]string{"--klog." + f.Name, "-" + f.Name + "=1"}); len(advice) != 2 {
			t.Errorf("%s: got %q", f.Name, advice)
		}
	})
	for args, want := range map[string]string{"-v": "agent version 1.2.3", "-v 4": "VKUBELET_LOG_LEVEL", "--v=1": "VKUBELET_LOG_LEVEL"} {
		if _, out := run([]provider.Kind{mock.Kind()}, nil, args); !strings.Contains(out, want) {
			t.Errorf("%s: got %q, want %q in it", args, out, want)
		}
	}
}

// upstreamVariables are the environment variables that virtual-kubelet v1.14 and node-cli read.
func upstreamVariables() []upstreamSetting {
	var all []upstreamSetting
	for name := range strings.FieldsSeq("KUBECONFIG KUBELET_PORT DEFAULT_NODE_NAME VKUBELET_POD_IP VKUBELET_TAINT_KEY VKUBELET_TAINT_VALUE VKUBELET_TAINT_EFFECT " +
		"APISERVER_CERT_LOCATION APISERVER_KEY_LOCATION APISERVER_CA_CERT_LOCATION") {
		all = append(all, upstreamSetting{[]string{name}, name, "unchanged"})
	}
	names := strings.Fields
	return append(all, []upstreamSetting{
		{names("DEFAULTNODE_NAME"), "VKUBELET_NODE_NAME", ""},
		{names("MASTER_URI"), "VKUBELET_SERVER", ""},
		{names("JAEGER_COLLECTOR_ENDPOINT JAEGER_AGENT_ENDPOINT OCAGENT_ENDPOINT"), "OTEL_EXPORTER_OTLP_ENDPOINT", "give the address of an OTLP receiver"},
		{names("JAEGER_USER JAEGER_PASSWORD"), "OTEL_EXPORTER_OTLP_HEADERS", "give an Authorization header"},
		{names("OCAGENT_INSECURE"), "OTEL_EXPORTER_OTLP_INSECURE", ""},
		{names("ZPAGES_PORT ZPAGES_ADDR"), "", "there are no zPages"},
	}...)
}

const upstreamPage = `<!-- Made from agent/cli/upstream.go by: go test ./agent/cli -update -->

# Coming from virtual-kubelet: flags and variables

vkubelet takes no setting from a flag. Given one of the flags below, it names the variable to set and exits with
code 2. The tables cover virtual-kubelet v1.14 and node-cli. The variables are described in
[configuration](configuration.md), and the 'OTEL_*' ones in [observability](observability.md).

'''sh
virtual-kubelet --provider mock --nodename edge --disable-taint                      # before
VKUBELET_PROVIDER=mock VKUBELET_NODE_NAME=edge VKUBELET_DISABLE_TAINT=true vkubelet  # now
'''

## Flags

klog's flags are also recognised without the 'klog.' prefix.

%s
## Environment variables

Those that are not marked as unchanged are ignored, with no warning.

%s`

func TestUpstreamPage(t *testing.T) {
	table := func(prefix string, settings []upstreamSetting) string {
		text := []byte("| virtual-kubelet | vkubelet | note |\n|---|---|---|\n")
		for _, s := range settings {
			variable := "none"
			if s.variable != "" {
				variable = "`" + s.variable + "`"
			}
			text = fmt.Appendf(text, "| `%s%s` | %s | %s |\n", prefix, strings.Join(s.names, "`, `"+prefix), variable, s.note)
		}
		return string(text)
	}
	const path = "../../docs/upstream-flags.md"
	want := fmt.Sprintf(strings.ReplaceAll(strings.ReplaceAll(upstreamPage, "'", "`"), "klog`s", "klog's"), table("--", upstreamFlags()), table("", upstreamVariables()))
	if *update {
		if err := os.WriteFile(path, []byte(want), 0o644); err != nil {
			t.Fatal(err)
		}
	}
	if have, err := os.ReadFile(path); string(have) != want {
		t.Errorf("%s is out of date (%v); run go test ./agent/cli -update", path, err)
	}
}

func TestAdviceNamesRealVariables(t *testing.T) {
	blank, _ := config.Load(config.Program{Kinds: []provider.Kind{mock.Kind()}}, nil) // it has no credentials
	var declared []string
	for _, v := range blank.Loader.Variables {
		declared = append(declared, v.Name, v.Alias)
	}
	for _, s := range slices.Concat(upstreamFlags(), upstreamVariables()) {
		if s.variable != "" && !strings.HasPrefix(s.variable, "OTEL_") && !slices.Contains(declared, s.variable) {
			t.Errorf("%s: there is no variable %s", s.names, s.variable)
		}
	}
}

package main

import (
	"cmp"
	"flag"
	"fmt"
	"os"
	"slices"
	"strings"
	"testing"

	gocmp "github.com/google/go-cmp/cmp"

	"github.com/vkubelet/vkubelet/agent/config"
	"github.com/vkubelet/vkubelet/provider/setting"
)

var update = flag.Bool("update", false, "rewrite the pages and files that are made from the settings")

func TestReferencePage(t *testing.T) {
	const origin = "<!-- Made from the settings' structs by: go test . -run TestReferencePage -update -->\n\n"
	blank, err := config.Load(config.Program{DirName: program().Name, Kinds: program().Kinds}, nil)
	if blank == nil {
		t.Fatal(err)
	}
	gateway, _ := config.LoadGatewayServer(nil)
	variables := slices.Concat(blank.Loader.Variables, gateway.Loader.Variables)
	for path, want := range map[string]string{"docs/configuration.md": origin + referencePage(variables), "deploy/vkubelet.env": envFile(blank)} {
		if *update {
			if err := os.WriteFile(path, []byte(want), 0o644); err != nil {
				t.Fatal(err)
			}
		}
		have, err := os.ReadFile(path)
		if err != nil {
			t.Fatal(err)
		}
		if diff := gocmp.Diff(string(have), want); diff != "" {
			t.Errorf("%s is out of date; run go test . -run TestReferencePage -update\n%s", path, diff)
		}
	}
	for _, v := range variables {
		if v.Meaning == "" || v.Allowed == "any text" && v.Name != "VKUBELET_PROVIDER_ID" {
			t.Errorf("%s lacks its meaning or what is allowed", v.Name)
		}
	}
}

const referenceIntro = `# Configuration

All settings are environment variables. Only 'VKUBELET_PROVIDER' is required. 'vkubelet config' prints the values in
effect. Telemetry is set through the standard 'OTEL_*' variables: see [observability](observability.md).

- Every mistake is reported at once, before anything starts, with exit code 2. That includes a kubeconfig or a
  certificate that cannot be read.
- An empty value counts as not set. Spaces, a carriage return or a pair of quotes round a value make no difference,
  and nor does letter case in keywords. Lists may have spaces and a trailing comma.
- A value that could mean two things is refused: '8GB' (write '8Gi' or '8G'), '512m' for a size, '30' for a duration.
- A path may start with '~/', or be relative to the working directory. Variables in it are not expanded.
- An unknown 'VKUBELET_*' variable gets a warning with the nearest real name, if one is close.
- If a variable is set under both of its names, the values must agree.
`

// referencePage returns a page in Markdown with every variable.
func referencePage(variables []*setting.Variable) string {
	var page strings.Builder
	page.WriteString(strings.ReplaceAll(referenceIntro, "'", "`"))
	var section string
	for _, v := range variables {
		if v.Section != section {
			section = v.Section
			fmt.Fprintf(&page, "\n## %s\n\n| variable | meaning | default | allowed |\n|---|---|---|---|\n", section)
		}
		name := "`" + v.Name + "`"
		if v.Alias != "" {
			name += " (also `" + v.Alias + "`)"
		}
		byDefault := cmp.Or(v.DefaultNote, "none")
		if v.Default != "" {
			byDefault = "`" + v.Default + "`"
		}
		fmt.Fprintf(&page, "| %s | %s | %s | %s |\n", name, v.Meaning, byDefault, v.Allowed)
	}
	return page.String()
}

const envFileIntro = `# vkubelet's settings. To set one, remove the # before its name; then run
#   systemctl restart vkubelet
# A comment needs a line of its own, and no shell expands the values.

# Start here. Choose what runs the pods: %s.
#VKUBELET_PROVIDER=%s

# Then join the cluster, with the three values that this prints on its control plane:
#   kubeadm token create --print-join-command
#VKUBELET_SERVER=
#VKUBELET_TOKEN=
#VKUBELET_CA_CERT_HASH=

# All that follows is optional.
`

const envFileEnd = `
### Telemetry

# The standard OTEL_* variables apply. With none set, nothing is exported.
#OTEL_EXPORTER_OTLP_ENDPOINT=
`

// envFile returns a file for systemd's EnvironmentFile, with every variable commented out.
func envFile(c *config.Config) string {
	var file strings.Builder
	names := c.Loader.Variable(config.ProviderVariable).Keywords
	last := len(names) - 1
	fmt.Fprintf(&file, envFileIntro, strings.Join(names[:last], ", ")+" or "+names[last], names[0])
	var section string
	for _, v := range c.Loader.Variables {
		if strings.Contains(envFileIntro, "#"+v.Name+"=") {
			continue
		}
		if v.Section != section {
			section = v.Section
			fmt.Fprintf(&file, "\n### %s\n", section)
		}
		text := v.Meaning + " Allowed: " + v.Allowed + "."
		if v.DefaultNote != "" {
			text += " Default: " + v.DefaultNote + "."
		}
		line := "#"
		for word := range strings.FieldsSeq(text) {
			if len(line)+len(word) >= 100 {
				file.WriteString("\n" + line)
				line = "#"
			}
			line += " " + word
		}
		fmt.Fprintf(&file, "\n%s\n#%s=%s\n", line, v.Name, v.Default)
	}
	return file.String() + envFileEnd
}

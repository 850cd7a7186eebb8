package agent

import (
	"flag"
	"fmt"
	"os"
	"regexp"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
)

var update = flag.Bool("update", false, "rewrite docs/configuration.md and deploy/vkubelet.env")

const referenceIntro = `<!-- Made from agent/config.go by: go test ./agent -run TestReferencePage -update -->

# Configuration

All settings are environment variables. Only 'VKUBELET_PROVIDER' is required. 'vkubelet config' prints the values in
effect. Telemetry is set through the standard 'OTEL_*' variables: see [observability](observability.md).

- Every mistake is reported at once, before anything starts, with exit code 2. That includes a kubeconfig or a
  certificate that cannot be read.
- An empty value counts as not set. Spaces, a carriage return or a pair of quotes round a value make no difference,
  and nor does letter case in keywords. Lists may have spaces and a trailing comma.
- A value that could mean two things is refused: '8GB' (write '8Gi' or '8G'), '512m' for a size, '30' for a duration.
- A path may start with '~/', or be relative to the working directory. Variables in it are not expanded.
- An unknown 'VKUBELET_*' variable gets a warning with the nearest real name.
- If a variable is set under both of its names, the values must agree.
`

func referencePage() string {
	var page strings.Builder
	page.WriteString(strings.ReplaceAll(referenceIntro, "'", "`"))
	var section string
	for _, v := range Variables() {
		if v.Section != section {
			section = v.Section
			fmt.Fprintf(&page, "\n## %s\n\n| variable | meaning | default | allowed |\n|---|---|---|---|\n", section)
		}
		name, byDefault := "`"+v.Name+"`", v.Default
		if v.Alias != "" {
			name += " (also `" + v.Alias + "`)"
		}
		if v.field.Tag.Get("envDefault") != "" {
			byDefault = "`" + byDefault + "`"
		} else if byDefault == "" {
			byDefault = "none"
		}
		fmt.Fprintf(&page, "| %s | %s | %s | %s |\n", name, v.Meaning, byDefault, v.Allowed)
	}
	return page.String()
}

const sampleIntro = `# vkubelet's settings. To set one, remove the # before its name; then run
#   systemctl restart vkubelet
# A comment needs a line of its own, and no shell expands the values.

# Start here. Choose what runs the pods: container, process, cluster, plugin or mock.
#VKUBELET_PROVIDER=container

# Then join the cluster, with the three values that this prints on its control plane:
#   kubeadm token create --print-join-command
#VKUBELET_SERVER=
#VKUBELET_TOKEN=
#VKUBELET_CA_CERT_HASH=

# All that follows is optional.
`

const sampleEnd = `
### Telemetry

# The standard OTEL_* variables apply. With none set, nothing is exported.
#OTEL_EXPORTER_OTLP_ENDPOINT=
`

func sampleFile() string {
	var file strings.Builder
	file.WriteString(sampleIntro)
	var section string
	for _, v := range Variables() {
		if strings.Contains(sampleIntro, "#"+v.Name+"=") {
			continue
		}
		if v.Section != section {
			section = v.Section
			fmt.Fprintf(&file, "\n### %s\n", section)
		}
		text := v.Meaning + " Allowed: " + v.Allowed + "."
		if described := v.field.Tag.Get("default"); described != "" {
			text += " Default: " + described + "."
		}
		line := "#"
		for word := range strings.FieldsSeq(text) {
			if len(line)+len(word) >= 100 {
				file.WriteString("\n" + line)
				line = "#"
			}
			line += " " + word
		}
		fmt.Fprintf(&file, "\n%s\n#%s=%s\n", line, v.Name, v.field.Tag.Get("envDefault"))
	}
	return file.String() + sampleEnd
}

func TestSampleFileWorksWithEveryLineOn(t *testing.T) {
	var settings []string
	for line := range strings.Lines(sampleFile()) {
		// To systemd, a backslash at the end of a comment may continue it.
		if line != "\n" && !strings.HasPrefix(line, "#") || strings.Contains(line, `\`) {
			t.Errorf("%q is not a plain comment", line)
		}
		if regexp.MustCompile(`^#\w+=.`).MatchString(line) {
			settings = append(settings, strings.TrimSpace(line[1:]))
		}
	}
	all, err := LoadConfig(environ(t, settings...))
	if err != nil {
		t.Fatal(err)
	}
	none, err := LoadConfig(environ(t, "VKUBELET_PROVIDER=container", "KUBECONFIG="+all.Kubeconfig[0]))
	if err != nil {
		t.Fatal(err)
	}
	if diff := cmp.Diff(none.Settings(), all.Settings()); diff != "" {
		t.Errorf("the sample's values are not the defaults:\n%s", diff)
	}
}

func TestReferencePage(t *testing.T) {
	for path, want := range map[string]string{"../docs/configuration.md": referencePage(), "../deploy/vkubelet.env": sampleFile()} {
		if *update {
			if err := os.WriteFile(path, []byte(want), 0o644); err != nil {
				t.Fatal(err)
			}
		}
		have, err := os.ReadFile(path)
		if err != nil {
			t.Fatal(err)
		}
		if diff := cmp.Diff(string(have), want); diff != "" {
			t.Errorf("%s is out of date; run go test ./agent -run TestReferencePage -update\n%s", path, diff)
		}
	}
	for _, v := range Variables() {
		if v.Meaning == "" || v.Allowed == "" || strings.HasSuffix(v.Allowed, " ") {
			t.Errorf("%s lacks its meaning or what is allowed", v.Name)
		}
	}
}

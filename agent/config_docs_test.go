package agent

import (
	"flag"
	"fmt"
	"os"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
)

var update = flag.Bool("update", false, "rewrite docs/configuration.md")

const referenceIntro = `<!-- Made from agent/config.go by: go test ./agent -run TestReferencePage -update -->

# Configuration

All settings are environment variables. Only 'VKUBELET_PROVIDER' is required.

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

func TestReferencePage(t *testing.T) {
	const path = "../docs/configuration.md"
	if *update {
		if err := os.WriteFile(path, []byte(referencePage()), 0o644); err != nil {
			t.Fatal(err)
		}
	}
	have, err := os.ReadFile(path)
	if err != nil {
		t.Fatal(err)
	}
	if diff := cmp.Diff(string(have), referencePage()); diff != "" {
		t.Errorf("out of date; run go test ./agent -run TestReferencePage -update\n%s", diff)
	}
	for _, v := range Variables() {
		if v.Meaning == "" || v.Allowed == "" || strings.HasSuffix(v.Allowed, " ") {
			t.Errorf("%s lacks its meaning or what is allowed", v.Name)
		}
	}
}

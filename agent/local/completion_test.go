package local

import (
	"io"
	"strings"
	"testing"
)

func TestComplete(t *testing.T) {
	a := startAgent(t, backend{}, somePods())
	complete := func(line string) string {
		var out strings.Builder
		Complete(t.Context(), a.session(nil, &out, io.Discard), []Suggestion{{"pods", "list"}, {"run", "run"}}, strings.Split(line, " "))
		var words []string
		for line := range strings.Lines(out.String()) {
			words = append(words, strings.Fields(line)[0])
		}
		return strings.Join(words, " ")
	}
	for line, want := range map[string]string{
		"":                             "pods run",
		"pods ":                        "db held web",
		"pods web -n shop ":            "db",
		"pods -n ":                     "lab shop",
		"pods -ns":                     "-nshop",
		"pods --namespace=":            "--namespace=lab --namespace=shop",
		"pods --n":                     "--namespace --no-headers",
		"pods --namespace":             "--namespace",
		"pods -o y":                    "yaml",
		"logs -f pod/w":                "pod/web",
		"logs web ":                    "app proxy setup",
		"logs web app ":                "",
		"logs --tail ":                 "",
		"logs db -nshop --container ":  "backup main",
		"exec web -itc p":              "proxy",
		"exec web -- ":                 "",
		"images ":                      "import remove",
		"images import -q some/":       fileNames,
		"images import --name ":        "",
		"images remove example.com/w":  "example.com/web:1 example.com/web:2",
		"images remove fedcba987654 f": "",
		"completion ":                  "bash fish zsh",
	} {
		if got := complete(line); got != want {
			t.Errorf("%q is completed by %q, want %q", line, got, want)
		}
	}
	a.stop()
	if got := complete("logs "); got != "" {
		t.Errorf("with no agent there is %q", got)
	}
}

func TestScriptsNameTheProgram(t *testing.T) {
	for _, shell := range shells() {
		got := (&agent{T: t}).run("completion "+shell, nil)
		if got.code != 0 || !strings.Contains(got.stdout, "_vk") || !strings.Contains(got.stdout, CompleteCommand) || strings.Contains(got.stdout, "vkubelet") {
			t.Errorf("%s: %#v", shell, got)
		}
	}
}

package main

import (
	"go/ast"
	"go/parser"
	"go/token"
	"io/fs"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"testing"
)

const module = "github.com/vkubelet/vkubelet"

type sourceFile struct {
	path string
	*ast.File
}

// productFiles parses the binary's sources, for every operating system.
func productFiles(t *testing.T) []sourceFile {
	t.Helper()
	var files []sourceFile
	err := filepath.WalkDir(".", func(path string, entry fs.DirEntry, err error) error {
		switch {
		case err != nil:
			return err
		case entry.IsDir() && path != "." && (path == "e2e" || path == "docs" || path == "provider/upstream" || entry.Name() == "testdata" || entry.Name()[0] == '.'):
			return filepath.SkipDir
		case !strings.HasSuffix(path, ".go") || strings.HasSuffix(path, "_test.go"):
			return nil
		}
		file, err := parser.ParseFile(token.NewFileSet(), path, nil, parser.SkipObjectResolution)
		files = append(files, sourceFile{path, file})
		return err
	})
	if err != nil || len(files) == 0 {
		t.Fatalf("found %d files: %v", len(files), err)
	}
	return files
}

func under(path, root string) bool { return path == root || strings.HasPrefix(path, root+"/") }

func TestImportsFollowTheLayers(t *testing.T) {
	rules := map[string]struct {
		// may lists our packages; one that ends in "/..." includes those under it.
		may []string
		why string
	}{
		"agent":     {[]string{"kube/...", "httpapi/...", "provider", "provider/podspec", "provider/records", "provider/setting", "provider/tunnel/...", "telemetry"}, "a program links only the providers that it lists"},
		"kube":      {[]string{"provider", "provider/podspec", "provider/tunnel/..."}, "it talks to the API server, and knows providers by their types alone"},
		"httpapi":   {[]string{"provider", "provider/podspec", "provider/unixsocket"}, "pod look-up and authentication are handed in"},
		"provider":  {nil, "a provider must not depend on the agent or reach its API client"},
		"telemetry": {nil, "other packages use the slog and OpenTelemetry APIs, so it needs none of them"},
	}
	for _, file := range productFiles(t) {
		layer, _, nested := strings.Cut(file.path, "/")
		if !nested {
			continue
		}
		rule, known := rules[layer]
		if !known {
			t.Errorf("%s: the product's code is main.go and five packages, and %s is not one", file.path, layer)
			continue
		}
		for _, spec := range file.Imports {
			path, _ := strconv.Unquote(spec.Path.Value)
			ours, isOurs := strings.CutPrefix(path, module+"/")
			allowed := slices.ContainsFunc(rule.may, func(pattern string) bool {
				root, recursive := strings.CutSuffix(pattern, "/...")
				return ours == root || recursive && under(ours, root)
			})
			if isOurs && !under(ours, layer) && !allowed {
				t.Errorf("%s imports %s: %s", file.path, ours, rule.why)
			}
			// The lease controller of component-helpers takes nothing less than a clientset.
			clientset := path == "k8s.io/client-go/kubernetes" && file.path != "kube/node/lease.go" || under(path, "k8s.io/client-go/informers")
			if clientset && layer != "provider" {
				t.Errorf("%s imports %s: use the typed client of one API group, so that the linker can drop the others", file.path, path)
			}
			if layer == "provider" && !under(file.path, "provider/cluster") && under(path, "k8s.io/client-go/kubernetes") {
				t.Errorf("%s imports %s: the agent makes every call to its own API server", file.path, path)
			}
		}
	}
}

// dependencies lists all that a program which imports the package links.
func dependencies(t *testing.T, pkg string) []string {
	t.Helper()
	out, err := exec.Command("go", "list", "-deps", pkg).Output()
	if err != nil || !strings.Contains(string(out), "k8s.io/api/") {
		t.Fatalf("go list gave no dependencies of %s: %v", pkg, err)
	}
	return strings.Fields(string(out))
}

func TestProgramsLinkOnlyWhatTheyUse(t *testing.T) {
	providers := []string{"provider/container", "provider/process", "provider/cluster", "provider/slurm", "provider/plugin", "provider/mock"}
	for pkg, unwanted := range map[string][]string{
		"./agent/cli":             append([]string{"provider/supervisor"}, providers...),
		"./docs/example-provider": providers,
		"./provider/supervisor":   {"agent", "kube", "provider/supervisor/keeper", "provider/supervisor/keeperruntime"},
	} {
		for _, path := range dependencies(t, pkg) {
			if slices.ContainsFunc(unwanted, func(root string) bool { return under(path, module+"/"+root) }) {
				t.Errorf("%s links %s", pkg, path)
			}
		}
	}
}

func TestBinaryLinksNoOtherKubeletAndNothingHeavy(t *testing.T) {
	for _, path := range dependencies(t, ".") {
		if under(path, "k8s.io/kubernetes") || strings.Contains(path, "virtual-kubelet") {
			t.Errorf("the binary links %s: it is meant to be small, and its behaviour its own", path)
		}
		for _, heavy := range []string{
			"k8s.io/apiserver", "k8s.io/component-base", "github.com/google/cel-go", "github.com/antlr4-go",
			"go.etcd.io", "sigs.k8s.io/apiserver-network-proxy", "k8s.io/kube-openapi/pkg/validation/strfmt",
		} {
			if under(path, heavy) {
				t.Errorf("the binary links %s: it costs memory in every agent and keeper", path)
			}
		}
	}
}

func TestNothingRegistersItself(t *testing.T) {
	for _, file := range productFiles(t) {
		for _, decl := range file.Decls {
			if fn, ok := decl.(*ast.FuncDecl); ok && fn.Recv == nil && fn.Name.Name == "init" {
				t.Errorf("%s has an init function: it would run in every keeper, and hide what main wires together", file.path)
			}
		}
	}
}

func TestOnlyCLIReadsTheEnvironment(t *testing.T) {
	readers := []string{"Getenv", "LookupEnv", "Environ", "ExpandEnv"}
	for _, file := range productFiles(t) {
		// OpenTelemetry's SDK reads only the process's environment, so telemetry puts the values there.
		if file.path == "agent/cli/cli.go" || file.path == "telemetry/variables.go" {
			continue
		}
		for node := range ast.Preorder(file.File) {
			selector, ok := node.(*ast.SelectorExpr)
			if !ok || !slices.Contains(readers, selector.Sel.Name) {
				continue
			}
			if pkg, ok := selector.X.(*ast.Ident); ok && slices.Contains([]string{"os", "syscall", "unix"}, pkg.Name) {
				t.Errorf("%s uses %s.%s: every setting is a field of config.Config or of a provider's Settings, where it is checked and documented", file.path, pkg.Name, selector.Sel.Name)
			}
		}
	}
}

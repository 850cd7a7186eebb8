package tools

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strings"
)

// ErrNoHistory says that the checkout is a shallow clone or a source archive.
var ErrNoHistory = errors.New("this checkout lacks the project's git history (in a shallow clone, run `git fetch --unshallow`)")

// Releases are the commits that users may upgrade from. Each release adds a line.
func Releases() []string {
	return []string{
		"7a2cbe885f99946668a941d767c737c56f2ce70e",
	}
}

// InstallReleases is Install for each release of vkubelet. It returns their paths, by commit.
func InstallReleases(ctx context.Context, modules string, progress io.Writer) (map[string]string, error) {
	dir, err := cacheDir()
	if err != nil {
		return nil, err
	}
	c := cache{dir: dir, modules: modules, progress: progress}
	binaries := map[string]string{}
	for _, commit := range Releases() {
		root, err := c.ensure(ctx, "vkubelet-"+commit, func(ctx context.Context, dir string) error { return c.buildRelease(ctx, dir, commit) })
		if err != nil {
			return nil, err
		}
		binaries[commit] = filepath.Join(root, "vkubelet")
	}
	return binaries, nil
}

func (c cache) buildRelease(ctx context.Context, dir, commit string) error {
	archive := command(ctx, "git", "-C", c.checkout(), "archive", commit)
	var complaint bytes.Buffer
	archive.Stderr = &complaint
	tree, err := archive.Output()
	if err != nil {
		return fmt.Errorf("%w: git archive: %w: %s", ErrNoHistory, err, bytes.TrimSpace(complaint.Bytes()))
	}
	fmt.Fprintf(c.progress, "Building vkubelet as of %.7s into %s. This takes a few minutes, once.\n", commit, c.dir)
	source := filepath.Join(filepath.Dir(dir), "source")
	if err := os.Mkdir(source, 0o755); err != nil {
		return err
	}
	unpack := command(ctx, "tar", "-x", "-f", "-", "-C", source)
	unpack.Stdin = bytes.NewReader(tree)
	if out, err := unpack.CombinedOutput(); err != nil {
		return fmt.Errorf("tar: %w\n%s", err, out)
	}
	if err := c.shareLibraries(ctx, source); err != nil {
		return err
	}
	// With the Makefile's settings, unchanged dependencies come from Go's build cache.
	build := command(ctx, "go", "build", "-C", source, "-buildvcs=false", "-tags", "urfave_cli_no_docs",
		"-ldflags", "-X main.version="+commit, "-o", filepath.Join(dir, "vkubelet"), ".")
	build.Env = append(os.Environ(), "CGO_ENABLED=0")
	if out, err := build.CombinedOutput(); err != nil {
		return fmt.Errorf("go build: %w\n%s", err, out)
	}
	return nil
}

func (c cache) checkout() string { return filepath.Join(c.modules, "..", "..") }

// shareLibraries gives the release today's versions of the libraries below client-go, as one that differs means
// compiling all of client-go again. Kubernetes' own modules stay as released: their types are in the state that it writes.
func (c cache) shareLibraries(ctx context.Context, source string) error {
	list := command(ctx, "go", "list", "-C", c.checkout(), "-deps", "-f", "{{with .Module}}{{.Path}}@{{.Version}}{{end}}", "k8s.io/client-go/kubernetes")
	list.Stderr = c.progress
	out, err := list.Output()
	if err != nil {
		return fmt.Errorf("go list: %w", err)
	}
	libraries := slices.DeleteFunc(strings.Fields(string(out)), func(module string) bool { return strings.HasPrefix(module, "k8s.io/") })
	slices.Sort(libraries)
	get := command(ctx, "go", append([]string{"get", "-C", source}, slices.Compact(libraries)...)...)
	if out, err := get.CombinedOutput(); err != nil {
		return fmt.Errorf("go get: %w\n%s", err, out)
	}
	return nil
}

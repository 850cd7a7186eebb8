package tools

import (
	"context"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"regexp"
	"strings"
)

// The go.mod files in flannel/ and flannel-cni/ pin the same versions; a build checks that.
const (
	flannelVersion       = "v0.28.10"
	flannelPluginVersion = "v0.9.1"
)

// Flannel locates flannel's daemon and its CNI plugin.
type Flannel struct {
	Daemon, Plugin string
}

// InstallFlannel is Install for flannel.
func InstallFlannel(ctx context.Context, modules string, progress io.Writer) (Flannel, error) {
	dir, err := cacheDir()
	if err != nil {
		return Flannel{}, err
	}
	c := cache{dir: dir, modules: modules, progress: progress}
	daemon, err := c.ensure(ctx, "flannel-"+flannelVersion, c.buildFlannel)
	if err != nil {
		return Flannel{}, err
	}
	plugin, err := c.ensure(ctx, "flannel-cni-"+flannelPluginVersion, func(ctx context.Context, dir string) error {
		return c.buildRival(ctx, dir, "flannel-cni", flannelPluginVersion)
	})
	return Flannel{Daemon: filepath.Join(daemon, "bin", "flanneld"), Plugin: filepath.Join(plugin, "bin", "flannel-cni")}, err
}

// buildFlannel leaves out the imports of two backends: UDP, which needs cgo, and Tencent Cloud,
// whose SDK not every module proxy serves.
func (c cache) buildFlannel(ctx context.Context, dir string) error {
	fmt.Fprintf(c.progress, "Building flannel %s into %s. This takes a minute or two, once.\n", flannelVersion, c.dir)
	list := command(ctx, "go", "list", "-C", filepath.Join(c.modules, "flannel"),
		"-f", "{{.Module.Version}} {{.Module.Dir}}", "github.com/flannel-io/flannel/pkg/version")
	list.Stderr = c.progress
	module, err := list.Output()
	if err != nil {
		return fmt.Errorf("go list: %w", err)
	}
	version, source, _ := strings.Cut(strings.TrimSpace(string(module)), " ")
	if version != flannelVersion {
		return fmt.Errorf("its go.mod pins flannel %s, but flannel.go says %s", version, flannelVersion)
	}
	text, err := os.ReadFile(filepath.Join(source, "main.go"))
	if err != nil {
		return err
	}
	main := filepath.Join(filepath.Dir(dir), "main.go")
	if err := os.WriteFile(main, regexp.MustCompile(`_ ".*/backend/(udp|tencentvpc)"`).ReplaceAll(text, nil), 0o644); err != nil {
		return err
	}
	return c.buildPackages(ctx, "flannel", []string{main}, "-o", filepath.Join(dir, "bin", "flanneld"))
}

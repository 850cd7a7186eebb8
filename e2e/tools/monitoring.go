package tools

import (
	"context"
	"errors"
	"fmt"
	"io"
	"path/filepath"
)

// The go.mod file in metrics-server/ pins the same version; a build checks that.
const metricsServerVersion = "v0.8.1"

// Monitoring locates the programs that watch a node.
type Monitoring struct {
	MetricsServer, Prometheus, Promtool string
}

// InstallMonitoring is Install for the programs that watch a node.
func InstallMonitoring(ctx context.Context, modules string, progress io.Writer) (Monitoring, error) {
	programs, err := InstallPrometheus(ctx, progress)
	if err == nil {
		programs.MetricsServer, err = InstallMetricsServer(ctx, modules, progress)
	}
	return programs, err
}

// InstallPrometheus leaves out metrics-server. Prometheus is the host's if it is on PATH, else Debian's.
func InstallPrometheus(ctx context.Context, progress io.Writer) (Monitoring, error) {
	dir, err := cacheDir()
	if err != nil {
		return Monitoring{}, err
	}
	c := cache{dir: dir, progress: progress}

	programs := Monitoring{Prometheus: "prometheus", Promtool: "promtool"}
	if !onPath(programs.Prometheus) || !onPath(programs.Promtool) {
		root, err := c.ensure(ctx, "prometheus-deb", c.unpackPrometheus)
		if err != nil {
			return Monitoring{}, fmt.Errorf("%w\nPut prometheus and promtool on PATH to do without it", err)
		}
		programs.Prometheus, programs.Promtool = filepath.Join(root, "usr/bin/prometheus"), filepath.Join(root, "usr/bin/promtool")
	}
	return programs, nil
}

// InstallMetricsServer is Install for metrics-server, and returns its path.
func InstallMetricsServer(ctx context.Context, modules string, progress io.Writer) (string, error) {
	dir, err := cacheDir()
	if err != nil {
		return "", err
	}
	c := cache{dir: dir, modules: modules, progress: progress}
	root, err := c.ensure(ctx, "metrics-server-"+metricsServerVersion, c.buildMetricsServer)
	return filepath.Join(root, "bin", "metrics-server"), err
}

func (c cache) buildMetricsServer(ctx context.Context, dir string) error {
	fmt.Fprintf(c.progress, "Building metrics-server %s into %s. This takes several minutes, once.\n", metricsServerVersion, c.dir)
	program := filepath.Join(dir, "bin", "metrics-server")
	if err := c.build(ctx, "metrics-server", "-o", program); err != nil {
		return err
	}
	return checkVersion(program, metricsServerVersion)
}

// unpackPrometheus takes Debian's, since conda-forge's has no promtool.
func (c cache) unpackPrometheus(ctx context.Context, dir string) error {
	if err := c.unpackDeb(ctx, dir, "prometheus"); err != nil {
		return err
	}
	if !exists(filepath.Join(dir, "usr/bin/promtool")) {
		return errors.New("this release's package has no promtool")
	}
	return nil
}

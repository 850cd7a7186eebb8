//go:build linux

package sandbox

import (
	"context"
	"os"
	"path/filepath"
	"regexp"
	"slices"

	v1 "k8s.io/api/core/v1"

	"github.com/vkubelet/vkubelet/provider/supervisor/hostpath"
	"github.com/vkubelet/vkubelet/provider/supervisor/mount"
	"github.com/vkubelet/vkubelet/provider/supervisor/volume"
)

func (s *Sandbox) prepareHostPath(ctx context.Context, spec *v1.HostPathVolumeSource) error {
	return s.calls.Run(ctx, spec.Path, mount.VolumeTimeout, func(context.Context, func()) error {
		path, err := s.findHostPath(spec)
		if err != nil {
			return err
		}
		return path.Ensure()
	})
}

// pinHostPath looks the path up again for each run, as it may have been replaced since the last.
func (s *Sandbox) pinHostPath(ctx context.Context, pins mount.Pins, spec *v1.HostPathVolumeSource, name string) (source string, isFile bool, err error) {
	return pins.Pin(ctx, spec.Path, name, mount.BindTree, func(context.Context) (*os.File, error) {
		path, err := s.findHostPath(spec)
		if err != nil {
			return nil, err
		}
		return path.Open()
	})
}

// findHostPath may wait for a file server.
func (s *Sandbox) findHostPath(spec *v1.HostPathVolumeSource) (hostpath.Path, error) {
	path, err := s.allowed.Find(spec, nil)
	if err != nil {
		return hostpath.Path{}, err
	}
	scratchName := regexp.MustCompile(`^\.?` + ScratchPrefix + `[0-9]+_`)
	for dir := path.String(); dir != "/"; dir = filepath.Dir(dir) {
		if scratchName.MatchString(filepath.Base(dir)) {
			return hostpath.Path{}, hostpath.OverlapError(spec.Path, dir)
		}
	}
	own := []string{string(s.options.Job.Node()), s.options.MemoryDir, s.options.ScratchDir}
	for _, private := range slices.Concat(s.options.Site.PrivatePaths, own, SystemPaths()) {
		if resolved := hostpath.RealPath(private); holds(resolved, path.String()) || holds(path.String(), resolved) {
			return hostpath.Path{}, hostpath.OverlapError(spec.Path, private)
		}
	}
	return path, nil
}

// holds reports whether a real path is dir or lies in it. Sites often mount one folder at two places, so it also compares files.
func holds(dir, path string) bool {
	if volume.Within(path, dir) {
		return true
	}
	outer, err := os.Lstat(dir)
	for ; err == nil && path != "/"; path = filepath.Dir(path) {
		if inner, err := os.Lstat(path); err == nil && os.SameFile(outer, inner) {
			return true
		}
	}
	return false
}

//go:build linux

package sandbox

import (
	"context"
	"os"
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
	if dir := s.folderOfOtherJob(path.String()); dir != "" {
		return hostpath.Path{}, hostpath.OverlapError(spec.Path, dir)
	}
	own := []string{string(s.options.Job.Node()), s.options.MemoryDir, s.options.ScratchDir}
	private := slices.Concat(s.options.Site.PrivatePaths, own, SystemPaths())
	for i := range private {
		private[i] = hostpath.RealPath(private[i])
	}
	// An automounter has mounted the private paths by now.
	mounts, err := mount.ReadTable()
	if err != nil {
		return hostpath.Path{}, err
	}
	overlaps := func(other string) bool {
		return volume.Within(path.String(), other) || volume.Within(other, path.String())
	}
	for _, closed := range private {
		// Sites often mount one folder at two places, such as /home and /gpfs/home.
		if overlaps(closed) || slices.ContainsFunc(mounts.Aliases(closed), overlaps) {
			return hostpath.Path{}, hostpath.OverlapError(spec.Path, closed)
		}
	}
	return path, nil
}

// folderOfOtherJob returns the scratch folder or the TMPDIR of a job in which the path lies, if any. That job may have yet to start.
func (s *Sandbox) folderOfOtherJob(path string) string {
	pattern := `/\.?` + ScratchPrefix + `[0-9]+_[^/]*`
	// A site that gives each job a TMPDIR puts the job's ID in its path.
	byID := regexp.MustCompile(`^(.*[^0-9])` + regexp.QuoteMeta(s.options.JobID) + `([^0-9/][^/]*)?/`)
	if around := byID.FindStringSubmatch(s.options.TempDir + "/"); around != nil {
		pattern += `|^` + regexp.QuoteMeta(around[1]) + `[0-9]+` + regexp.QuoteMeta(around[2])
	}
	if at := regexp.MustCompile(`(` + pattern + `)/`).FindStringIndex(path + "/"); at != nil {
		return path[:at[1]-1]
	}
	return ""
}

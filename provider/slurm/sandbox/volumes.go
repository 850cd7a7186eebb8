//go:build linux

package sandbox

import (
	"context"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"

	v1 "k8s.io/api/core/v1"

	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/podspec"
	"github.com/vkubelet/vkubelet/provider/supervisor"
	"github.com/vkubelet/vkubelet/provider/supervisor/mount"
)

// PrepareVolume implements supervisor.VolumePreparer.
func (s *Sandbox) PrepareVolume(ctx context.Context, pod *v1.Pod, spec *v1.Volume, _ provider.Inputs) (supervisor.FileTarget, error) {
	if err := s.makeFolders(pod); err != nil {
		return supervisor.FileTarget{}, err
	}
	switch {
	case podspec.HasFiles(spec):
		return s.fileTarget(pod, spec), nil
	case spec.EmptyDir != nil:
		return supervisor.FileTarget{}, s.makeEmptyDir(pod, spec)
	case spec.HostPath != nil:
		return supervisor.FileTarget{}, s.prepareHostPath(ctx, spec.HostPath)
	}
	return supervisor.FileTarget{}, fmt.Errorf("a job has no %s volumes", podspec.VolumeKind(spec))
}

// volumeDir is the folder of any volume but a hostPath.
func (s *Sandbox) volumeDir(spec *v1.Volume) string {
	if spec.EmptyDir != nil && spec.EmptyDir.Medium != v1.StorageMediumMemory {
		return filepath.Join(s.disk, "volumes", spec.Name)
	}
	return filepath.Join(s.memory, "volumes", spec.Name)
}

// fileTarget gives the files the kubelet's modes, and the only user and group that there are.
func (s *Sandbox) fileTarget(pod *v1.Pod, spec *v1.Volume) supervisor.FileTarget {
	owner := mount.FileOwner(pod, spec)
	if owner.FSGroup != nil {
		owner.FSGroup = new(int64(os.Getegid()))
	}
	if owner.TokenUID != nil {
		owner.TokenUID = new(int64(os.Geteuid()))
	}
	return supervisor.FileTarget{Dir: s.volumeDir(spec), Owner: owner}
}

// makeEmptyDir leaves alone one that is ready, whose mode a container may have changed.
func (s *Sandbox) makeEmptyDir(pod *v1.Pod, spec *v1.Volume) error {
	dir := s.volumeDir(spec)
	ready := filepath.Join(s.memory, spec.Name+".ready")
	if _, err := os.Lstat(ready); err == nil {
		return nil
	}
	if err := os.MkdirAll(dir, 0o700); err != nil {
		return err
	}
	mode := fs.ModePerm
	if spec.EmptyDir.Medium == v1.StorageMediumMemory {
		if err := mount.EnsureMemoryVolume(dir, pod, spec.EmptyDir, s.nodeMemory); err != nil {
			return err
		}
		mode |= fs.ModeSticky
	}
	if supervisor.PodSecurity(pod).FSGroup != nil {
		mode |= fs.ModeSetgid
	}
	if err := os.Chmod(dir, mode); err != nil {
		return err
	}
	return os.WriteFile(ready, nil, 0o600)
}

package process

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strings"
	"syscall"

	v1 "k8s.io/api/core/v1"
)

// link stands in for a mount, which a process without root cannot have.
type link struct {
	// at is the mount path, clean and absolute.
	at string
	// source is a volume's folder, or a file; subPath leads on from it.
	source, subPath string
}

func mountPoint(mountPath string) string { return path.Join("/", mountPath) }

func (l link) covers(at string) bool { return at == l.at || strings.HasPrefix(at, l.at+"/") }

func volumeLinks(box sandbox, mounts []v1.VolumeMount) []link {
	links := make([]link, len(mounts))
	for i, mount := range mounts {
		links[i] = link{mountPoint(mount.MountPath), box.path(volumesDir, mount.Name), path.Clean(mount.SubPath)}
	}
	return links
}

func messageLink(box sandbox, container *v1.Container) link {
	at := cmp.Or(container.TerminationMessagePath, v1.TerminationMessagePathDefault)
	return link{at: mountPoint(at), source: box.path(messagesDir, container.Name)}
}

// nestedLinks maps each place inside a volume where the container needs a link to that link.
func nestedLinks(box sandbox, container *v1.Container) map[string]link {
	links := append(volumeLinks(box, container.VolumeMounts), messageLink(box, container))
	nested := map[string]link{}
	for i, l := range links {
		if dir, name := locate("", l.at, slices.Delete(slices.Clone(links), i, i+1)); dir != "" {
			nested[filepath.Join(dir, name)] = l
		}
	}
	return nested
}

// placeLinks puts each link under top. One whose path lies inside another's goes
// into that volume, where the kubelet would leave an empty mount point.
func placeLinks(top string, links []link) error {
	links = slices.SortedStableFunc(slices.Values(links), func(a, b link) int { return cmp.Compare(len(a.at), len(b.at)) })
	for i, l := range links {
		if err := l.place(locate(top, l.at, links[:i])); err != nil {
			return fmt.Errorf("cannot mount at %s: %w", l.at, err)
		}
	}
	return nil
}

// locate says in which folder, and where in it, a path of the container really is.
func locate(top, at string, links []link) (dir, name string) {
	inner := link{source: top}
	for _, l := range links {
		if l.covers(at) && len(l.at) > len(inner.at) {
			inner = l
		}
	}
	return inner.source, path.Join(".", inner.subPath, strings.TrimPrefix(at, inner.at))
}

// place works through os.Root, since the pod may have planted links in its volumes.
func (l link) place(dir, name string) error {
	if l.subPath != "" && l.subPath != "." {
		if err := ensureSubPath(l.source, l.subPath); err != nil {
			return fmt.Errorf("subPath %q: %w", l.subPath, err)
		}
	}
	root, err := os.OpenRoot(dir)
	if err != nil {
		return err
	}
	defer root.Close()
	first, _, _ := strings.Cut(name, "/")
	if leads, _ := root.Readlink(first); strings.HasPrefix(leads, "..data/") {
		return errors.New("it lies among the files of the volume around it, which each update replaces")
	}
	if err := makeOpenDirs(root, path.Dir(name)); err != nil {
		return err
	}
	target := filepath.Join(l.source, l.subPath)
	if present, err := root.Readlink(name); err == nil && present == target {
		return nil
	}
	// An earlier container's link or an empty folder gives way; a pod's data never does.
	if info, err := root.Lstat(name); err == nil && (info.Mode().IsRegular() || root.Remove(name) != nil) {
		return errors.New("the volume around it has files there, which cannot be hidden from a host process")
	}
	return root.Symlink(target, name)
}

func ensureSubPath(volume, subPath string) error {
	root, err := os.OpenRoot(volume)
	if err != nil {
		return err
	}
	defer root.Close()
	if _, err := root.Stat(subPath); !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	return makeOpenDirs(root, subPath)
}

// makeOpenDirs makes the missing folders of a path, writable by whichever user
// the pod has. The sandbox keeps everyone else out.
func makeOpenDirs(root *os.Root, name string) error {
	if name == "." {
		return nil
	}
	if err := makeOpenDirs(root, path.Dir(name)); err != nil {
		return err
	}
	if err := root.Mkdir(name, 0o700); errors.Is(err, fs.ErrExist) {
		return nil
	} else if err != nil {
		return err
	}
	// Through the descriptor, so that a name swapped meanwhile leads nowhere else.
	dir, err := root.OpenFile(name, os.O_RDONLY|syscall.O_DIRECTORY, 0)
	if err != nil {
		return err
	}
	defer dir.Close()
	info, err := dir.Stat()
	if err != nil {
		return err
	}
	return dir.Chmod(info.Mode()&fs.ModeSetgid | 0o777)
}

// workingDir is under the mount point, unless the pod names an absolute path
// outside all its volumes: that one is the host's.
func workingDir(top, asked string, links []link) string {
	at := mountPoint(asked)
	if path.IsAbs(asked) && !slices.ContainsFunc(links, func(l link) bool { return l.covers(at) }) {
		return at
	}
	return filepath.Join(top, at)
}

// makeWorkingDir makes a missing working directory, as container runtimes do, but never on the host.
func makeWorkingDir(top, asked string, links []link) error {
	at := mountPoint(asked)
	if workingDir(top, asked, links) == at {
		return nil
	}
	return ensureSubPath(locate(top, at, links))
}

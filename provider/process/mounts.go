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

	v1 "k8s.io/api/core/v1"

	"github.com/vkubelet/vkubelet/provider/volume"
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

// outermostFirst sorts links so that each comes after those that it lies inside.
func outermostFirst(links []link) []link {
	return slices.SortedStableFunc(slices.Values(links), func(a, b link) int { return cmp.Compare(len(a.at), len(b.at)) })
}

// nestedLinks maps each place inside a volume where the container needs a link to that link.
func nestedLinks(box sandbox, container *v1.Container) map[string]link {
	outer, nested := linksByPath{}, map[string]link{}
	for _, l := range outermostFirst(append(volumeLinks(box, container.VolumeMounts), messageLink(box, container))) {
		if dir, name := outer.locate("", l.at); dir != "" {
			nested[filepath.Join(dir, name)] = l
		}
		outer[l.at] = l
	}
	return nested
}

// placeLinks puts each link under top. One whose path lies inside another's goes
// into that volume, where the kubelet would leave an empty mount point.
func placeLinks(top string, links []link) error {
	outer := linksByPath{}
	for _, l := range outermostFirst(links) {
		dir, name := outer.locate(top, l.at)
		if err := l.place(top, dir, name); err != nil {
			return fmt.Errorf("cannot mount at %s: %w", l.at, err)
		}
		outer[l.at] = l
	}
	return nil
}

type linksByPath map[string]link

// locate says in which folder, and where in it, a path of the container really is.
func (links linksByPath) locate(top, at string) (dir, name string) {
	for above := at; above != "/"; above = path.Dir(above) {
		if l, found := links[above]; found {
			return l.source, path.Join(".", l.subPath, strings.TrimPrefix(at, above))
		}
	}
	return top, path.Join(".", at)
}

// place works through os.Root, since the pod may have planted links in its volumes.
func (l link) place(top, dir, name string) error {
	if l.subPath != "" && l.subPath != "." {
		if err := ensureFolders(top, l.source, l.subPath); err != nil {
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
	if err := ensureFolders(top, dir, path.Dir(name)); err != nil {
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

// ensureFolders makes a missing path inside dir. In a volume each new folder has the
// volume's mode, as under the kubelet. Under top it is writable by whichever user
// the pod has: the sandbox keeps everyone else out.
func ensureFolders(top, dir, name string) error {
	root, err := os.OpenRoot(dir)
	if err != nil {
		return err
	}
	defer root.Close()
	if _, err := root.Stat(name); !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	if dir == top {
		return volume.MakeFolders(root, name, 0o777)
	}
	info, err := root.Stat(".")
	if err != nil {
		return err
	}
	return volume.MakeFolders(root, name, info.Mode())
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
	byPath := linksByPath{}
	for _, l := range links {
		byPath[l.at] = l
	}
	dir, name := byPath.locate(top, at)
	return ensureFolders(top, dir, name)
}

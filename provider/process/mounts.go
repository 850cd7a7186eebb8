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

	"github.com/vkubelet/vkubelet/provider/podspec"
	"github.com/vkubelet/vkubelet/provider/supervisor"
	"github.com/vkubelet/vkubelet/provider/supervisor/hostpath"
	"github.com/vkubelet/vkubelet/provider/supervisor/volume"
)

// link stands in for a mount, which a process without root cannot have.
type link struct {
	// at is the mount path, clean and absolute.
	at string
	// source is a volume's folder, or a file; subPath leads on from it.
	source, subPath string
	// readOnly is what the mount asks for, and hasFiles says that the agent writes the volume's files.
	readOnly, hasFiles bool
	// host is set for a hostPath, and refusal too if the node does not allow it.
	host    *hostpath.Path
	refusal error
}

func (l link) target() string { return filepath.Join(l.source, l.subPath) }

func mountPoint(mountPath string) string { return path.Join("/", mountPath) }

func (l link) covers(at string) bool { return volume.Within(at, l.at) }

func (r *hostRuntime) volumeLinks(pod *v1.Pod, mounts []v1.VolumeMount) []link {
	links := make([]link, len(mounts))
	for i, mount := range mounts {
		spec := podspec.Volume(pod, mount.Name)
		l := link{
			at: mountPoint(mount.MountPath), source: r.volumeDir(pod, mount.Name), subPath: path.Clean(mount.SubPath),
			readOnly: mount.ReadOnly, hasFiles: podspec.HasFiles(spec),
		}
		if spec.HostPath != nil {
			l.host = new(hostpath.Path)
			if *l.host, l.refusal = r.findHostPath(spec.HostPath); l.refusal == nil {
				l.source = l.host.String()
			}
		}
		links[i] = l
	}
	return links
}

func (r *hostRuntime) messageLink(c supervisor.Container) link {
	return link{at: mountPoint(cmp.Or(c.Spec.TerminationMessagePath, v1.TerminationMessagePathDefault)), source: r.messageFile(c)}
}

// resolve makes a missing subPath, and resolves any links that a pod has put on the way to it.
func (l *link) resolve() error {
	switch {
	case l.refusal != nil:
		return l.refusal
	case !filepath.IsLocal(l.subPath):
		return fmt.Errorf("subPath %q leaves the volume", l.subPath)
	case l.host != nil:
		if err := l.host.Ensure(); err != nil {
			return err
		}
		return l.host.Join(l.subPath).Ensure()
	case l.subPath == ".":
		return nil
	}
	if err := ensureFolders("", l.source, l.subPath); err != nil {
		return fmt.Errorf("subPath %q: %w", l.subPath, err)
	}
	if l.hasFiles {
		return nil // Its links are the agent's, and lead to each new version.
	}
	target, err := filepath.EvalSymlinks(l.target())
	if err != nil || !volume.Within(target, l.source) {
		return cmp.Or(err, fmt.Errorf("subPath %q leaves the volume", l.subPath))
	}
	l.subPath, err = filepath.Rel(l.source, target)
	return err
}

// checkReadOnly fails if a read-only link leads into what another lets the container write.
// Confinement applies to the real path, which both have in common.
func checkReadOnly(links []link) error {
	for _, l := range links {
		for _, other := range links {
			if l.readOnly && !l.hasFiles && !other.readOnly && volume.Within(l.target(), other.target()) {
				return fmt.Errorf("%s cannot be read-only for a host process that may write the same files at %s", l.at, other.at)
			}
		}
	}
	return nil
}

// outermostFirst sorts links so that each comes after those that it lies inside.
func outermostFirst(links []link) []link {
	return slices.SortedStableFunc(slices.Values(links), func(a, b link) int { return cmp.Compare(len(a.at), len(b.at)) })
}

// nestedLinks maps each place inside a volume where the container needs a link to that link.
func nestedLinks(links []link) (map[string]link, error) {
	outer, nested := linksByPath{}, map[string]link{}
	for _, l := range outermostFirst(links) {
		around, name, found := outer.locate(l.at)
		if around.host != nil {
			return nil, fmt.Errorf("%s lies in the hostPath at %s, where a link to it would stay on the host", l.at, around.at)
		}
		if found {
			nested[filepath.Join(around.source, name)] = l
		}
		outer[l.at] = l
	}
	return nested, nil
}

// placeLinks puts each link under top. One whose path lies inside another's goes
// into that volume, where the kubelet would leave an empty mount point.
func placeLinks(top string, links []link) error {
	if _, err := nestedLinks(links); err != nil {
		return err
	}
	outer := linksByPath{}
	for _, l := range outermostFirst(links) {
		around, name, _ := outer.locate(l.at)
		if err := l.place(top, cmp.Or(around.source, top), name); err != nil {
			return fmt.Errorf("cannot mount at %s: %w", l.at, err)
		}
		outer[l.at] = l
	}
	return nil
}

type linksByPath map[string]link

// locate returns the link around a path of the container, and where that path is in the link's
// source. If there is no such link, the name is relative to the mount point.
func (links linksByPath) locate(at string) (around link, name string, found bool) {
	for above := at; above != "/"; above = path.Dir(above) {
		if l, found := links[above]; found {
			return l, path.Join(".", l.subPath, strings.TrimPrefix(at, above)), true
		}
	}
	return link{}, path.Join(".", at), false
}

// place works through os.Root, since the pod may have planted links in its volumes.
func (l link) place(top, dir, name string) error {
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
	target := l.target()
	if present, err := root.Readlink(name); err == nil && present == target {
		return nil
	}
	// An earlier container's link or an empty folder is replaced, but never a pod's data.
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

// makeWorkingDir makes a missing working directory, as container runtimes do, but only in
// the mount point or a volume.
func makeWorkingDir(top, asked string, links []link) error {
	at := mountPoint(asked)
	if workingDir(top, asked, links) == at {
		return nil
	}
	byPath := linksByPath{}
	for _, l := range links {
		byPath[l.at] = l
	}
	around, name, _ := byPath.locate(at)
	if around.host == nil {
		return ensureFolders(top, cmp.Or(around.source, top), name)
	}
	// The process enters one that exists with its own rights, so a link on the way does no harm.
	if _, err := os.Stat(filepath.Join(around.source, name)); !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	return around.host.Join(name).Ensure()
}

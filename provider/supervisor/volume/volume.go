// Package volume writes the files of a ConfigMap, Secret, downward API or
// projected volume, so that a reader sees either the old set or the new one.
//
// The layout is the kubelet's, because programs that reload their configuration
// watch for the replacement of ..data:
//
//	..2006_01_02_15_04_05.123456789/key    one version of the whole set
//	..data -> ..2006_01_02_15_04_05.123456789
//	key -> ..data/key
//
// The kubelet's own AtomicWriter is in k8s.io/kubernetes, which this binary does not link.
package volume

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"math/rand/v2"
	"os"
	"path"
	"path/filepath"
	"strings"
	"syscall"
	"time"

	"k8s.io/apimachinery/pkg/api/resource"

	"github.com/vkubelet/vkubelet/provider"
)

// DataLink is the link in a volume to its current version.
const DataLink = "..data"

const (
	nextDataLink  = "..data_tmp"
	versionLayout = "..2006_01_02_15_04_05"
)

// Write makes dir, which it creates if need be, show exactly these files. It
// writes nothing if dir does so already, and finishes what a crash left undone.
// It syncs nothing: the first call after a power cut finds and replaces what was lost.
// Entries of dir that it did not make stay, even where they hide a file; see MakeMountPoint.
// Calls for one dir must not overlap.
func Write(dir string, files []provider.File, owner Owner) error {
	want, err := newFileSet(files, owner)
	if err != nil {
		return err
	}
	if err := os.MkdirAll(dir, dirMode); err != nil {
		return ExplainFull(filepath.Dir(dir), err)
	}
	root, err := os.OpenRoot(dir)
	if err != nil {
		return err
	}
	defer root.Close()
	if err := update(root, want); err != nil {
		return ExplainFull(dir, fmt.Errorf("write volume %s: %w", dir, err))
	}
	return nil
}

// KeepTokens gives each token that has no data the content that it has in dir. It leaves
// out those that dir lacks, and returns their paths.
func KeepTokens(dir string, files []provider.File) (kept []provider.File, absent []string, err error) {
	for _, file := range files {
		if file.Token && len(file.Data) == 0 {
			if file.Data, err = readCurrent(dir, file.Path); err != nil && !errors.Is(err, fs.ErrNotExist) {
				return nil, nil, err
			}
			if len(file.Data) == 0 {
				absent = append(absent, file.Path)
				continue
			}
		}
		kept = append(kept, file)
	}
	return kept, absent, nil
}

// maxTokenSize bounds what is read of a token, since a host process owns its files.
const maxTokenSize = 64 << 10

func readCurrent(dir, name string) ([]byte, error) {
	root, err := os.OpenRoot(dir)
	if err != nil {
		return nil, err
	}
	defer root.Close()
	// Opening a FIFO that has taken the file's place must not block.
	file, err := root.OpenFile(path.Join(DataLink, name), os.O_RDONLY|syscall.O_NONBLOCK, 0)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	if info, err := file.Stat(); err != nil || !info.Mode().IsRegular() {
		return nil, err
	}
	return io.ReadAll(io.LimitReader(file, maxTokenSize))
}

// WithVersion calls use with the name of the volume's current version, and again
// until no update has come in between.
func WithVersion(ctx context.Context, dir string, use func(version string) error) error {
	for ctx.Err() == nil {
		version, err := os.Readlink(filepath.Join(dir, DataLink))
		if err != nil {
			return err
		}
		if !isVersion(version) {
			return fmt.Errorf("the %s link of volume %s is damaged", DataLink, dir)
		}
		err = use(version)
		if now, _ := os.Readlink(filepath.Join(dir, DataLink)); now == version {
			return err
		}
	}
	return ctx.Err()
}

func update(root *os.Root, want *fileSet) error {
	if err := want.dirPermissions.apply(root, "."); err != nil {
		return err
	}
	// A link that is missing or damaged is replaced.
	previous, _ := root.Readlink(DataLink)
	if !isVersion(previous) {
		previous = ""
	}
	version := previous
	if version == "" || !want.matches(root, version) {
		version = fmt.Sprintf("%s.%d", time.Now().UTC().Format(versionLayout), rand.Uint32())
		if err := publish(root, version, want); err != nil {
			return err
		}
	}
	if err := dropLinks(root, ".", previous, want); err != nil {
		return err
	}
	// The old version goes last, because watchers take its removal to mean that the update is complete.
	return errors.Join(addLinks(root, "."), removeOldVersions(root, version))
}

// publish writes a new version and points ..data at it, or leaves no trace of it.
func publish(root *os.Root, version string, want *fileSet) (err error) {
	if err := root.Mkdir(version, privateDirMode); err != nil {
		return err
	}
	defer func() {
		if err != nil {
			err = errors.Join(err, root.RemoveAll(version))
		}
	}()
	if err := want.writeTo(root, version); err != nil {
		return err
	}
	if err := root.RemoveAll(nextDataLink); err != nil {
		return err
	}
	if err := root.Symlink(version, nextDataLink); err != nil {
		return err
	}
	return root.Rename(nextDataLink, DataLink)
}

// removeOldVersions removes every version but the given one, and a leftover temporary link.
func removeOldVersions(root *os.Root, version string) error {
	entries, err := fs.ReadDir(root.FS(), ".")
	if err != nil {
		return err
	}
	for _, entry := range entries {
		if name := entry.Name(); name != version && (name == nextDataLink || isVersion(name)) {
			if err := root.RemoveAll(name); err != nil {
				return err
			}
		}
	}
	return nil
}

func isVersion(name string) bool {
	// Parse reads the random suffix as a fraction of a second.
	_, err := time.Parse(versionLayout, name)
	return err == nil && strings.Count(name, ".") == 3
}

// Within reports whether a clean path is dir or lies in it.
func Within(path, dir string) bool {
	return path == dir || strings.HasPrefix(path, strings.TrimSuffix(dir, "/")+"/")
}

// MakeFolders makes the missing directories of a path with the mode, whatever the umask.
// They keep a setgid bit that they inherit.
func MakeFolders(root *os.Root, name string, mode fs.FileMode) error {
	if name == "." {
		return nil
	}
	if err := MakeFolders(root, path.Dir(name), mode); err != nil {
		return err
	}
	if err := root.Mkdir(name, mode.Perm()); errors.Is(err, fs.ErrExist) {
		return nil
	} else if err != nil {
		return err
	}
	// The mode is set through a descriptor, in case the name is swapped for a link meanwhile.
	dir, err := root.OpenFile(name, os.O_RDONLY|syscall.O_DIRECTORY, 0)
	if err != nil {
		return err
	}
	defer dir.Close()
	info, err := dir.Stat()
	if err != nil {
		return err
	}
	return dir.Chmod(info.Mode()&fs.ModeSetgid | mode)
}

// ExplainFull adds the limits of the tmpfs at dir to an ENOSPC error, because a user would
// otherwise look for a full disk. It returns other errors unchanged.
func ExplainFull(dir string, err error) error {
	const tmpfsMagic = 0x01021994
	var system syscall.Statfs_t
	if !errors.Is(err, syscall.ENOSPC) || syscall.Statfs(dir, &system) != nil || system.Type != tmpfsMagic {
		return err
	}
	size := resource.NewQuantity(int64(system.Blocks*uint64(system.Bsize)), resource.BinarySI)
	return fmt.Errorf("the pod's Secrets, projected files and variables do not fit in its tmpfs of %s and %d files: %w", size, system.Files, err)
}

// A mount inside a version would go with it at the next update. So the way to a mount
// point is made of real directories, with a link for each of their other entries:
//
//	conf/key -> ../..data/conf/key
//	conf/mount-point/
//
// A file that is mounted over is real too, and is rewritten in place for the
// containers that have no such mount.

// linkText is the target of the link that points name at the current version.
func linkText(name string) string {
	return strings.Repeat("../", strings.Count(name, "/")) + path.Join(DataLink, name)
}

func isFileLink(root *os.Root, name string) bool {
	target, err := root.Readlink(name)
	return err == nil && target == linkText(name)
}

// addLinks links each entry that the current version has in a directory.
func addLinks(root *os.Root, dir string) error {
	entries, err := fs.ReadDir(root.FS(), path.Join(DataLink, dir))
	if err != nil {
		return err
	}
	for _, entry := range entries {
		name := path.Join(dir, entry.Name())
		switch shown, missing := root.Lstat(name); {
		case missing != nil:
			err = root.Symlink(linkText(name), name)
		case shown.IsDir() && entry.IsDir():
			err = addLinks(root, name)
		case shown.Mode().IsRegular() && entry.Type().IsRegular():
			err = syncRealFile(root, name)
		}
		if err != nil && !errors.Is(err, fs.ErrExist) {
			return err
		}
	}
	return nil
}

// syncRealFile gives a real file the content and the permissions that it has in the current version.
func syncRealFile(root *os.Root, name string) error {
	info, err := root.Lstat(path.Join(DataLink, name))
	if err != nil {
		return err
	}
	data, err := root.ReadFile(path.Join(DataLink, name))
	want := fileContent{data: data, permissions: permissionsOf(info)}
	if err != nil || want.matches(root, name) {
		return err
	}
	if err := want.permissions.apply(root, name); err != nil {
		return err
	}
	return root.WriteFile(name, data, privateFileMode)
}

// dropLinks removes, from a directory, the links to what the previous version had and want lacks.
func dropLinks(root *os.Root, dir, previous string, want *fileSet) error {
	entries, err := fs.ReadDir(root.FS(), dir)
	if err != nil {
		return err
	}
	had := func(name string) bool {
		_, err := root.Lstat(path.Join(previous, name))
		return previous != "" && err == nil
	}
	for _, entry := range entries {
		name := path.Join(dir, entry.Name())
		_, isFile := want.files[name]
		switch {
		case strings.HasPrefix(name, ".."):
		case entry.IsDir() && (want.dirs[name] || had(name)):
			err = dropLinks(root, name, previous, want)
		case isFile, want.dirs[name]:
		case isFileLink(root, name):
			err = root.Remove(name)
		case entry.Type().IsRegular() && had(name):
			err = root.WriteFile(name, nil, privateFileMode)
		}
		if err != nil && !errors.Is(err, fs.ErrNotExist) {
			return err
		}
	}
	return nil
}

// MakeMountPoint makes a directory or a file in a volume that no update will remove or
// replace. It may overlap with Write.
func MakeMountPoint(ctx context.Context, dir, name string, isFile bool) error {
	root, err := os.OpenRoot(dir)
	if err != nil {
		return err
	}
	defer root.Close()
	return ExplainFull(dir, WithVersion(ctx, dir, func(string) error {
		var walked string
		for part := range strings.SplitSeq(name, "/") {
			walked = path.Join(walked, part)
			if err := makeReal(root, walked, isFile && walked == name); err != nil {
				return err
			}
		}
		return addLinks(root, ".")
	}))
}

// makeReal puts an empty directory or file where there is a link or nothing.
func makeReal(root *os.Root, name string, isFile bool) error {
	// Write may put the link back in between.
	for {
		if isFileLink(root, name) {
			if err := root.Remove(name); err != nil && !errors.Is(err, fs.ErrNotExist) {
				return err
			}
		}
		var err error
		if isFile {
			var made *os.File
			if made, err = root.OpenFile(name, os.O_CREATE|os.O_EXCL, 0o644); err == nil {
				err = made.Close()
			}
		} else {
			err = MakeFolders(root, name, dirMode)
		}
		if err != nil && !errors.Is(err, fs.ErrExist) {
			return err
		}
		if !isFileLink(root, name) {
			return nil
		}
	}
}

// Package volume writes the files of a ConfigMap, Secret, downward API or
// projected volume, so that a reader sees either the old set or the new one.
//
// The layout is the kubelet's, because programs that reload their configuration
// watch for the replacement of ..data:
//
//	..2006_01_02_15_04_05.123456789/key    one version of the whole set
//	..data -> ..2006_01_02_15_04_05.123456789
//	key -> ..data/key
package volume

import (
	"errors"
	"fmt"
	"io/fs"
	"math/rand/v2"
	"os"
	"path"
	"strings"
	"time"

	"github.com/vkubelet/vkubelet/provider"
)

const (
	dataLink      = "..data"
	nextDataLink  = "..data_tmp"
	versionLayout = "..2006_01_02_15_04_05"
)

// Write makes dir, which it creates if need be, show exactly these files. It
// writes nothing if dir does so already, and finishes what a crash left undone.
// Entries of dir that it did not make stay, even where they hide a file.
// Calls for one dir must not overlap.
func Write(dir string, files []provider.File, owner Owner) error {
	want, err := newFileSet(files, owner)
	if err != nil {
		return err
	}
	if err := os.MkdirAll(dir, folderMode); err != nil {
		return err
	}
	root, err := os.OpenRoot(dir)
	if err != nil {
		return err
	}
	defer root.Close()
	if err := update(root, want); err != nil {
		return fmt.Errorf("write volume %s: %w", dir, err)
	}
	return nil
}

func update(root *os.Root, want *fileSet) error {
	if err := want.folderAccess.apply(root, "."); err != nil {
		return err
	}
	version, err := root.Readlink(dataLink)
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	if !isVersion(version) || !want.isIn(root, version) {
		version = fmt.Sprintf("%s.%d", time.Now().UTC().Format(versionLayout), rand.Uint32())
		if err := publish(root, version, want); err != nil {
			return err
		}
	}
	if err := addLinks(root, want); err != nil {
		return err
	}
	return sweep(root, version, want)
}

// publish writes a new version and points ..data at it, or leaves no trace of it.
func publish(root *os.Root, version string, want *fileSet) (err error) {
	if err := root.Mkdir(version, privateFolderMode); err != nil {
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
	return root.Rename(nextDataLink, dataLink)
}

func addLinks(root *os.Root, want *fileSet) error {
	for name := range want.topNames {
		err := root.Symlink(path.Join(dataLink, name), name)
		if err != nil && !errors.Is(err, fs.ErrExist) {
			return err
		}
	}
	return nil
}

// sweep removes other versions, and links to files that are gone.
func sweep(root *os.Root, version string, want *fileSet) error {
	entries, err := fs.ReadDir(root.FS(), ".")
	if err != nil {
		return err
	}
	for _, entry := range entries {
		name := entry.Name()
		if name == version || want.topNames[name] {
			continue
		}
		if name == nextDataLink || isVersion(name) || isFileLink(root, name) {
			if err := root.RemoveAll(name); err != nil {
				return err
			}
		}
	}
	return nil
}

func isVersion(name string) bool {
	// Parse takes the random suffix for a fraction of a second.
	_, err := time.Parse(versionLayout, name)
	return err == nil && strings.Count(name, ".") == 3
}

func isFileLink(root *os.Root, name string) bool {
	target, err := root.Readlink(name)
	return err == nil && target == path.Join(dataLink, name)
}

package volume

import (
	"context"
	"errors"
	"io/fs"
	"os"
	"path"
	"strings"
)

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

// syncRealFile gives a real file the content and the access that it has in the current version.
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

package setting

import (
	"errors"
	"fmt"
	"path/filepath"
	"strings"
)

// Path is an absolute path. A relative one starts at the working directory.
type Path string

// UnmarshalText implements encoding.TextUnmarshaler.
func (p *Path) UnmarshalText(text []byte) error {
	if strings.IndexAny(string(text), `~$%"'`) == 0 {
		return fmt.Errorf("no shell reads this value, so spell the path out without the %c", text[0])
	}
	path, err := filepath.Abs(string(text))
	*p = Path(path)
	return err
}

// PathList holds absolute paths, written with colons between them.
type PathList []string

// UnmarshalText implements encoding.TextUnmarshaler.
func (l *PathList) UnmarshalText(text []byte) error {
	for _, entry := range splitPaths(string(text)) {
		var path Path
		if err := path.UnmarshalText([]byte(entry)); err != nil {
			return err
		}
		*l = append(*l, string(path))
	}
	return nil
}

func (l PathList) String() string { return strings.Join(l, ":") }

// FolderList holds absolute paths, written with commas or colons between them.
type FolderList []string

// UnmarshalText implements encoding.TextUnmarshaler.
func (l *FolderList) UnmarshalText(text []byte) error {
	if strings.Contains(string(text), " /") || strings.Contains(string(text), ";") {
		return errors.New("this looks like several paths with something else between them")
	}
	return (*PathList)(l).UnmarshalText(text)
}

// SearchPath is a value for PATH.
type SearchPath string

// UnmarshalText implements encoding.TextUnmarshaler.
func (p *SearchPath) UnmarshalText(text []byte) error {
	dirs := splitPaths(string(text))
	for _, dir := range dirs {
		if !filepath.IsAbs(dir) || strings.Contains(dir, ",/") || strings.Contains(dir, ";/") {
			return fmt.Errorf("%q is not one absolute path", dir)
		}
	}
	*p = SearchPath(strings.Join(dirs, ":"))
	return nil
}

func splitPaths(list string) (paths []string) {
	for path := range strings.SplitSeq(list, ":") {
		if path = strings.TrimSpace(path); path != "" {
			paths = append(paths, path)
		}
	}
	return paths
}

package static

import (
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
)

const (
	// maxManifestSize is below etcd's default limit, which a mirror pod must fit.
	maxManifestSize = 1 << 20
	maxFiles        = 1000
)

var (
	errTooLarge   = fmt.Errorf("it is larger than %d MiB", maxManifestSize>>20)
	errNotRegular = errors.New("it is not a regular file")
	errBrokenLink = errors.New("it is a link to a file that does not exist")
	errExtension  = errors.New("it is not read, as it is a folder or has another extension than .yaml, .yml, .json or .manifest")
)

// list returns the paths of the manifests at path, and those of the other entries that are worth a mention.
func list(path string) (manifests, others []string, err error) {
	info, err := os.Stat(path)
	if err == nil && !info.IsDir() {
		return []string{path}, nil, nil
	}
	entries, err := os.ReadDir(path)
	switch {
	case errors.Is(err, fs.ErrNotExist):
		return nil, nil, nil
	case err != nil:
		return nil, nil, withoutPath(err)
	case len(entries) > maxFiles:
		return nil, nil, fmt.Errorf("it holds more than %d files", maxFiles)
	}
	for _, entry := range entries {
		switch name := entry.Name(); {
		case isTemporary(name):
		case slices.Contains([]string{".yaml", ".yml", ".json", ".manifest"}, strings.ToLower(filepath.Ext(name))),
			filepath.Ext(name) == "" && !entry.IsDir():
			manifests = append(manifests, filepath.Join(path, name))
		default:
			others = append(others, filepath.Join(path, name))
		}
	}
	return manifests, others, nil
}

// isTemporary reports whether the name is hidden, or one that editors use for as long as a file is open.
func isTemporary(name string) bool {
	// Vim tries a folder with a file named 4913, and sed -i writes to sed and six random characters.
	if name == "4913" || strings.HasPrefix(name, "sed") && len(name) == len("sedXXXXXX") && filepath.Ext(name) == "" {
		return true
	}
	return strings.HasPrefix(name, ".") || strings.HasPrefix(name, "#") || strings.HasSuffix(name, "~") ||
		slices.Contains([]string{".swp", ".swo", ".swx", ".kate-swp"}, filepath.Ext(name))
}

// reading is the result of one attempt to read a file.
type reading struct {
	content []byte
	err     error
}

// version identifies a reading.
type version [sha256.Size]byte

func (r reading) version() version {
	return sha256.Sum256(fmt.Appendf(nil, "%v\n%s", r.err, r.content))
}

func (r reading) isGone() bool {
	return errors.Is(r.err, fs.ErrNotExist) || errors.Is(r.err, errBrokenLink)
}

func read(path string) reading {
	content, err := readRegular(path)
	if errors.Is(err, fs.ErrNotExist) {
		if _, linkErr := os.Readlink(path); linkErr == nil {
			err = errBrokenLink
		}
	}
	return reading{content, withoutPath(err)}
}

func readRegular(path string) ([]byte, error) {
	// Merely opening a device can have effects.
	if info, err := os.Stat(path); err != nil {
		return nil, err
	} else if !info.Mode().IsRegular() {
		return nil, errNotRegular
	}
	// The file may have been replaced by a FIFO since.
	file, err := os.OpenFile(path, os.O_RDONLY|syscall.O_NONBLOCK|syscall.O_NOCTTY, 0)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	if info, err := file.Stat(); err != nil {
		return nil, err
	} else if !info.Mode().IsRegular() {
		return nil, errNotRegular
	}
	content, err := io.ReadAll(io.LimitReader(file, maxManifestSize+1))
	if len(content) > maxManifestSize {
		return nil, errTooLarge
	}
	return content, err
}

// withoutPath shortens an error whose path a problem names anyway.
func withoutPath(err error) error {
	if pathErr, ok := errors.AsType[*fs.PathError](err); ok {
		return pathErr.Err
	}
	return err
}

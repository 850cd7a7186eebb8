package spool

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"syscall"

	"github.com/google/renameio/v2"

	"github.com/vkubelet/vkubelet/provider/supervisor/netfs"
)

// The most that a document may take as JSON, in a file or on the link.
const (
	MaxManifestSize = 64 << 20
	MaxReportSize   = 4 << 20
	maxSmallFile    = 64 << 10
)

// ErrDamaged is wrapped by the error for a file that was read, and is not what was written.
var ErrDamaged = errors.New("the file is damaged")

func encodeJSON[T any](name string, document T, limit int) ([]byte, error) {
	data, err := json.Marshal(document)
	if len(data) > limit {
		return nil, fmt.Errorf("%s would take %d bytes, and the limit is %d", name, len(data), limit)
	}
	return data, err
}

// writeJSON replaces a file, whose name is its path below the Node's folder.
func writeJSON[T any](d Dir, name string, document T, limit int) error {
	data, err := encodeJSON(d.path(name), document, limit)
	if err != nil {
		return err
	}
	return d.within(filepath.Dir(name), func(folder *os.Root) error {
		return replace(folder, filepath.Base(name), privateFile, bytes.NewReader(data))
	})
}

// replace keeps the file as it was unless all of the new content has reached the server. NFS
// reports a full quota as late as at the sync or the close, and both precede the rename.
func replace(folder *os.Root, name string, mode fs.FileMode, content io.Reader) error {
	file, err := renameio.NewPendingFile(name, renameio.WithRoot(folder), renameio.WithStaticPermissions(mode))
	if err != nil {
		return err
	}
	defer func() { _ = file.Cleanup() }()
	if _, err := io.Copy(file, content); err != nil {
		return err
	}
	return file.CloseAtomicallyReplace()
}

func readJSON[T any](d Dir, name string, limit int) (T, error) {
	var document, none T
	var data []byte
	err := retryStale(func() error {
		return d.within(filepath.Dir(name), func(folder *os.Root) (err error) {
			data, err = readFresh(folder, filepath.Base(name), int64(limit)+1)
			return err
		})
	})
	switch {
	case err != nil:
		return none, err
	case len(data) > limit:
		return none, fmt.Errorf("%s: %w: it is longer than %d bytes", d.path(name), ErrDamaged, limit)
	case json.Unmarshal(data, &document) != nil:
		// The decoder's error is left out, as it may quote a Secret.
		return none, fmt.Errorf("%s: %w", d.path(name), ErrDamaged)
	}
	return document, nil
}

func readFresh(folder *os.Root, name string, limit int64) ([]byte, error) {
	revalidate(folder, ".")
	file, err := folder.Open(name)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	netfs.Refresh(file)
	return io.ReadAll(io.LimitReader(file, limit))
}

// revalidate makes this host see the names that a folder has now.
func revalidate(parent *os.Root, name string) {
	if folder, err := parent.Open(name); err == nil {
		netfs.Refresh(folder)
		_ = folder.Close()
	}
}

// retryStale repeats a read whose file another host replaced meanwhile.
func retryStale(read func() error) error {
	const attempts = 5
	for attempt := 1; ; attempt++ {
		if err := read(); !errors.Is(err, syscall.ESTALE) || attempt == attempts {
			return err
		}
	}
}

func ignoreMissing(err error) error {
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	return err
}

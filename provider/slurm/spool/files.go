package spool

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"syscall"

	"github.com/google/renameio/v2"
)

// The most that a document may take as JSON, in a file or on the link.
const (
	MaxManifestSize = 64 << 20
	MaxReportSize   = 4 << 20
	maxSmallFile    = 64 << 10
)

// ErrDamaged is wrapped by the error for a file that was read, and is not what was written.
var ErrDamaged = errors.New("the file is damaged")

// writeJSON keeps the file as it was unless all of the new content has reached the server. NFS
// reports a full quota as late as at the sync or the close, and both precede the rename.
func writeJSON[T any](path string, document T, limit int) error {
	data, err := json.Marshal(document)
	if err != nil {
		return err
	}
	if len(data) > limit {
		return fmt.Errorf("%s would take %d bytes, and the limit is %d", path, len(data), limit)
	}
	file, err := newPendingFile(path, privateFile)
	if err != nil {
		return err
	}
	defer func() { _ = file.Cleanup() }()
	if _, err := file.Write(data); err != nil {
		return err
	}
	return file.CloseAtomicallyReplace()
}

func newPendingFile(path string, mode fs.FileMode) (*renameio.PendingFile, error) {
	return renameio.NewPendingFile(path, renameio.WithTempDir(filepath.Dir(path)), renameio.WithStaticPermissions(mode))
}

func readJSON[T any](path string, limit int) (T, error) {
	var document, none T
	data, err := retryStale(func() ([]byte, error) { return readFresh(path, limit) })
	if err != nil {
		return none, err
	}
	// The decoder's error is left out, as it may quote a Secret.
	if json.Unmarshal(data, &document) != nil {
		return none, fmt.Errorf("%s: %w", path, ErrDamaged)
	}
	return document, nil
}

func readFresh(path string, limit int) ([]byte, error) {
	Revalidate(filepath.Dir(path))
	file, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	data, err := io.ReadAll(io.LimitReader(file, int64(limit)+1))
	if len(data) > limit {
		return nil, fmt.Errorf("%s: %w: it is longer than %d bytes", path, ErrDamaged, limit)
	}
	return data, err
}

// Revalidate makes this host see the names that a folder has now. An NFS client remembers for up to
// a minute which file a name stood for, or that there was none, but asks the server when the folder is opened.
func Revalidate(folder string) {
	if file, err := os.Open(folder); err == nil {
		_ = file.Close()
	}
}

// retryStale repeats a read whose file another host replaced meanwhile.
func retryStale[T any](read func() (T, error)) (T, error) {
	const attempts = 5
	for attempt := 1; ; attempt++ {
		result, err := read()
		if !errors.Is(err, syscall.ESTALE) || attempt == attempts {
			return result, err
		}
	}
}

func ignoreMissing(err error) error {
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	return err
}

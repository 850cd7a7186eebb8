// Package reload follows certificates in files, so that they can be replaced while the agent runs.
// Its FileWatch serves other files too.
package reload

import (
	"bytes"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/fsnotify/fsnotify"

	"github.com/vkubelet/vkubelet/kube"
)

// settleTime lets a writer finish with both files of a pair.
const settleTime = 200 * time.Millisecond

// KeyPair calls use with the certificate and key in two files whenever they differ from
// the current ones, until ctx ends.
func KeyPair(ctx context.Context, log *slog.Logger, certFile, keyFile string, current func() *tls.Certificate, use func(*tls.Certificate)) {
	followFiles(ctx, log, []string{certFile, keyFile}, func() error {
		changed, err := loadPair(certFile, keyFile, current(), use)
		if changed {
			log.Info("reloaded the certificate and its key")
		}
		return err
	})
}

func loadPair(certFile, keyFile string, current *tls.Certificate, use func(*tls.Certificate)) (changed bool, err error) {
	cert, certErr := readPEM(certFile)
	key, keyErr := readPEM(keyFile)
	if err := errors.Join(certErr, keyErr); err != nil {
		return false, err
	}
	pair, err := tls.X509KeyPair(cert, key)
	if err != nil || slices.EqualFunc(pair.Certificate, current.Certificate, bytes.Equal) {
		return false, err
	}
	use(&pair)
	return true, nil
}

// Authorities calls use with the PEM certificates in a file whenever they differ from the
// last that it accepted, which at first are current, until ctx ends.
func Authorities(ctx context.Context, log *slog.Logger, file string, current []byte, use func([]byte) error) {
	followFiles(ctx, log, []string{file}, func() error {
		bundle, err := readPEM(file)
		if err != nil || bytes.Equal(bundle, current) {
			return err
		}
		if err := use(bundle); err != nil {
			return err
		}
		current = bundle
		log.Info("reloaded the certificate authorities")
		return nil
	})
}

// readPEM refuses a file that ends within a block, which a parser would skip in silence.
func readPEM(path string) ([]byte, error) {
	content, err := os.ReadFile(path)
	if err == nil && bytes.Count(content, []byte("-----BEGIN")) != bytes.Count(content, []byte("-----END")) {
		return nil, fmt.Errorf("%s is incomplete", path)
	}
	return content, err
}

// followFiles calls load at once, and whenever the files may have changed, until ctx ends.
func followFiles(ctx context.Context, log *slog.Logger, files []string, load func() error) {
	log = log.With("files", strings.Join(files, ","))
	for ctx.Err() == nil {
		// Made anew each time, as a change may have led the links elsewhere.
		watch, watchErr := WatchFiles(files)
		if err := load(); err != nil {
			log.Warn("keeping the old certificate, as the new one is unusable", "error", err)
		}
		pause := settleTime
		if watchErr != nil {
			log.Warn("cannot watch a certificate for changes; trying again in a minute", "error", watchErr)
			pause = time.Minute
		} else {
			watch.AwaitChange(ctx)
			watch.Close()
		}
		kube.Sleep(ctx, pause)
	}
}

const maxLinks = 40

// FileWatch waits for one change to some files, or to the links that lead to them.
type FileWatch struct {
	watcher *fsnotify.Watcher
	names   []string
}

// WatchFiles starts a watch. The files need not exist. A folder among them stands for its entries too.
func WatchFiles(files []string) (*FileWatch, error) {
	for {
		watcher, err := fsnotify.NewWatcher()
		if err != nil {
			return nil, err
		}
		names := resolvedNames(files)
		for _, name := range names {
			err = errors.Join(err, watcher.Add(filepath.Dir(name)))
			// A change to a bind-mounted file raises no event in its folder.
			if info, statErr := os.Lstat(name); statErr == nil && (info.Mode().IsRegular() || info.IsDir()) {
				_ = watcher.Add(name)
			}
		}
		moved := !slices.Equal(names, resolvedNames(files))
		if err == nil && !moved {
			return &FileWatch{watcher, names}, nil
		}
		_ = watcher.Close()
		if !moved {
			return nil, err
		}
	}
}

// Close ends the watch.
func (w *FileWatch) Close() { _ = w.watcher.Close() }

// AwaitChange returns once something has changed since the watch began, or ctx ends.
func (w *FileWatch) AwaitChange(ctx context.Context) {
	for {
		select {
		case event := <-w.watcher.Events:
			changed := filepath.Clean(event.Name)
			if slices.ContainsFunc(w.names, func(name string) bool {
				return changed == name || changed == filepath.Dir(name) || filepath.Dir(changed) == name
			}) {
				return
			}
		case <-w.watcher.Errors: // events were lost
			return
		case <-ctx.Done():
			return
		}
	}
}

// resolvedNames lists each link on the paths to the files, and where each path ends: at the
// file, or at the first name that is missing.
func resolvedNames(files []string) (names []string) {
	for _, file := range files {
		file, _ = filepath.Abs(file)
		at, rest := "/", strings.Split(file, "/")
		for links := 0; len(rest) > 0 && links < maxLinks; {
			at, rest = filepath.Join(at, rest[0]), rest[1:]
			if _, err := os.Lstat(at); err != nil {
				break
			}
			if target, err := os.Readlink(at); err == nil {
				links++
				names = append(names, at)
				at, rest = filepath.Dir(at), append(strings.Split(target, "/"), rest...)
				if filepath.IsAbs(target) {
					at = "/"
				}
			}
		}
		names = append(names, at)
	}
	return names
}

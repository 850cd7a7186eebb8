package agent

import (
	"bytes"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"slices"
	"strings"
	"time"

	"github.com/vkubelet/vkubelet/kube"
	"github.com/vkubelet/vkubelet/kube/auth"
)

// settleTime lets a writer finish with both files of a pair.
const settleTime = 200 * time.Millisecond

func (a *agent) reloadPair(what, certFile, keyFile string, current func() *tls.Certificate, use func(*tls.Certificate)) {
	a.reload(what, []string{certFile, keyFile}, func() (bool, error) { return loadPair(certFile, keyFile, current(), use) })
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

func (a *agent) reloadClientCA(file string, clientCA *auth.ClientCA) {
	a.reload("client CA", []string{file}, func() (bool, error) {
		bundle, err := readPEM(file)
		if err != nil || bytes.Equal(bundle, clientCA.CurrentCABundleContent()) {
			return false, err
		}
		return true, clientCA.Set(bundle)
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

func (a *agent) reload(what string, files []string, load func() (changed bool, err error)) {
	a.launch(what+" reload", func(ctx context.Context) error {
		followFiles(ctx, a.Log, what, files, load)
		return nil
	})
}

// followFiles calls load at once, and whenever the files may have changed, until ctx ends.
func followFiles(ctx context.Context, log *slog.Logger, what string, files []string, load func() (changed bool, err error)) {
	log = log.With("files", strings.Join(files, ","))
	for ctx.Err() == nil {
		// Made anew each time, as a change may have led the links elsewhere.
		watch, watchErr := watchFiles(files)
		if changed, err := load(); err != nil {
			log.Warn("keeping the old "+what+", as the new one is unusable", "error", err)
		} else if changed {
			log.Info("reloaded the " + what)
		}
		pause := settleTime
		if watchErr != nil {
			log.Warn("cannot watch the "+what+" for changes; trying again in a minute", "error", watchErr)
			pause = time.Minute
		} else {
			watch.awaitChange(ctx)
		}
		kube.Sleep(ctx, pause)
	}
}

package reload

import (
	"context"
	"crypto/tls"
	"errors"
	"log/slog"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"time"

	certutil "k8s.io/client-go/util/cert"
)

func TestPairIsFollowedThroughLinks(t *testing.T) {
	dir := t.TempDir()
	at := func(name string) string { return filepath.Join(dir, name) }
	check := func(errs ...error) {
		t.Helper()
		if err := errors.Join(errs...); err != nil {
			t.Fatal(err)
		}
	}
	fill := func(folder, host string) (cert []byte) {
		cert, key, err := certutil.GenerateSelfSignedCertKey(host, nil, nil)
		check(err, os.MkdirAll(at(folder), 0o700), os.WriteFile(at(folder+"/crt"), cert, 0o600), os.WriteFile(at(folder+"/key"), key, 0o600))
		return cert
	}
	// The layout of a Secret's volume.
	fill("..1", "first")
	check(os.Symlink("..1", at("..data")), os.Symlink("..data/crt", at("crt")), os.Symlink(at("..data/key"), at("key")))

	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	var follower sync.WaitGroup
	defer follower.Wait()
	defer cancel()
	outcomes, current := make(chan string), &tls.Certificate{}
	follower.Go(func() {
		followFiles(ctx, slog.New(slog.DiscardHandler), []string{at("crt"), at("key")}, func() error {
			_, err := loadPair(at("crt"), at("key"), current, func(pair *tls.Certificate) { current = pair })
			outcome := current.Leaf.DNSNames[0]
			if err != nil {
				outcome += ": " + err.Error()
			}
			select {
			case outcomes <- outcome:
			case <-ctx.Done():
			}
			return err
		})
	})
	await := func(host, problem string) {
		t.Helper()
		for {
			select {
			case outcome := <-outcomes:
				if strings.HasPrefix(outcome, host) && strings.Contains(outcome, problem) {
					return
				}
			case <-ctx.Done():
				t.Fatalf("never came to %s with %q", host, problem)
			}
		}
	}
	await("first", "")

	cert := fill("..2", "second")
	check(os.Symlink("..2", at("..new")), os.Rename(at("..new"), at("..data")), os.RemoveAll(at("..1")))
	await("second", "")

	check(os.WriteFile(at("..2/crt"), cert[:len(cert)-100], 0o600))
	await("second", "incomplete")
	check(os.RemoveAll(at("..2")))
	await("second", "no such file")
	fill("..2", "third")
	await("third", "")
}

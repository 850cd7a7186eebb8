//go:build linux

package image

import (
	"context"

	v1 "k8s.io/api/core/v1"

	"github.com/vkubelet/vkubelet/provider/supervisor/registry"
)

// ensure applies the pull policy. It returns the image pinned, and its repository@digest.
func (s *Store) ensure(ctx context.Context, request registry.Request) (*storedImage, string, error) {
	pullCtx := ctx
	// The puller refuses a bad name.
	if name, err := registry.ParseName(request.Name); err == nil {
		if request.Policy != v1.PullAlways {
			var stop func()
			pullCtx, stop = s.untilImported(ctx, name)
			defer stop()
		} else if s.isImported(name) {
			request.Advice = "to use the imported image of this name, set imagePullPolicy: IfNotPresent"
		}
	}
	id, repoDigest, err := s.puller.Ensure(pullCtx, request)
	if err != nil {
		if ctx.Err() == nil && pullCtx.Err() != nil { // The image has been imported.
			return s.ensure(ctx, request)
		}
		return nil, "", err
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.images[id], repoDigest, nil
}

func (s *Store) isImported(name registry.Name) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.catalog.Imported[s.catalog.Names[name.String()].Image]
}

// importWaiter is a pull that an import of its image makes needless.
type importWaiter struct {
	name   string
	cancel context.CancelFunc
}

// untilImported returns a context that ends when the name is imported, since a
// registry that is out of reach may take minutes to fail a pull.
func (s *Store) untilImported(ctx context.Context, name registry.Name) (_ context.Context, stop func()) {
	ctx, cancel := context.WithCancel(ctx)
	waiter := &importWaiter{name.String(), cancel}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.importWaiters[waiter] = true
	return ctx, func() {
		cancel()
		s.mu.Lock()
		defer s.mu.Unlock()
		delete(s.importWaiters, waiter)
	}
}

// pullTarget is the store as a registry.Store.
type pullTarget struct{ store *Store }

func (t pullTarget) LookUp(name string) (registry.Resolved, bool) {
	t.store.mu.Lock()
	defer t.store.mu.Unlock()
	to, known := t.store.catalog.Names[name]
	return to, known
}

func (t pullTarget) PinPresent(name registry.Name, allowed func(registry.Grants) bool) (registry.Resolved, bool) {
	s := t.store
	s.mu.Lock()
	defer s.mu.Unlock()
	to := s.catalog.Names[name.String()]
	img := s.images[to.Image]
	if img == nil || !allowed(s.catalog.Grants[to.Image][name.Repository()]) {
		return to, false
	}
	img.pins++
	return to, true
}

func (t pullTarget) Install(ctx context.Context, d registry.Download) error {
	in := &installation{source: d.Source, name: d.Name.String(), repository: d.Name.Repository(), private: d.Private, critical: d.Critical}
	return t.store.install(ctx, in, newStoredImage(d.Image), d.Image.Distinct)
}

func (t pullTarget) PinPulled(name registry.Name, to registry.Resolved, proofs []string) (int64, bool) {
	s := t.store
	s.mu.Lock()
	img := s.images[to.Image]
	if img == nil {
		s.mu.Unlock()
		return 0, false
	}
	img.pins++
	changed := s.catalog.addPull(name, to, proofs)
	s.mu.Unlock()
	if changed {
		s.catalogChanged()
	}
	return img.Size, true
}

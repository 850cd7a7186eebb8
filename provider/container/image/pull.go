//go:build linux

package image

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"

	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/codes"
	"go.opentelemetry.io/otel/trace"
	v1 "k8s.io/api/core/v1"
)

// ensure applies the pull policy. It returns the image pinned, and its repository@digest.
func (s *Store) ensure(ctx context.Context, request Request) (*storedImage, string, error) {
	// The caller's span gives a tracer that does nothing outside a trace.
	ctx, span := trace.SpanFromContext(ctx).TracerProvider().Tracer("vkubelet").Start(ctx, "pull",
		trace.WithAttributes(attribute.String("container.image.name", request.Name)))
	defer span.End()
	img, digest, err := s.findOrPull(ctx, request)
	if err != nil {
		span.SetStatus(codes.Error, strings.ToValidUTF8(err.Error(), "?"))
	}
	return img, digest, err
}

func (s *Store) findOrPull(ctx context.Context, request Request) (*storedImage, string, error) {
	name, err := parseName(request.Name)
	if err != nil {
		return nil, "", request.refuse("InspectFailed", ReasonInvalidName, fmt.Sprintf("Failed to apply default image tag %q: %v", request.Name, err))
	}
	sources := sync.OnceValue(func() []endpoint {
		var secrets []*v1.Secret
		if request.Secrets != nil {
			secrets = request.Secrets(ctx)
		}
		return s.registries.sources(name, keyringOf(secrets))
	})

	pullCtx := ctx
	if request.Policy != v1.PullAlways {
		var stop func()
		pullCtx, stop = s.untilImported(ctx, name)
		defer stop()
		img, to := s.pinPresent(name, nil, request.Authorized)
		if img == nil && to.Image != "" {
			img, to = s.pinPresent(name, proofsOf(sources()), false)
		}
		if img != nil {
			trace.SpanFromContext(ctx).SetAttributes(attribute.Bool("vkubelet.image.present", true))
			request.event(false, "Pulled", fmt.Sprintf("Container image %q already present on machine", request.Name))
			return img, name.at(to.Digest), nil
		}
	}
	if request.Policy == v1.PullNever {
		return nil, "", request.refuse(ReasonNeverPull, ReasonNeverPull, fmt.Sprintf("Container image %q is not present with pull policy of Never", request.Name))
	}

	request.event(false, "Pulling", fmt.Sprintf("Pulling image %q", request.Name))
	began := time.Now()
	img, to, err := s.pullAndPin(pullCtx, name, sources(), request.Critical)
	if err != nil {
		if ctx.Err() != nil {
			return nil, "", ctx.Err()
		}
		if pullCtx.Err() != nil { // The image has been imported.
			return s.findOrPull(ctx, request)
		}
		err = fmt.Errorf("failed to pull and unpack image %q: %w", name, err)
		if request.Policy == v1.PullAlways && s.isImported(name) {
			err = fmt.Errorf("%w; to use the imported image of this name, set imagePullPolicy: IfNotPresent", err)
		}
		request.event(true, "Failed", fmt.Sprintf("Failed to pull image %q: %v", request.Name, err))
		return nil, "", &Error{Reason: ReasonPull, Err: err}
	}
	took := time.Since(began).Truncate(time.Millisecond)
	request.event(false, "Pulled", fmt.Sprintf("Successfully pulled image %q in %v (%v including waiting). Image size: %d bytes.", request.Name, took, took, img.Size))
	return img, name.at(to.Digest), nil
}

func (s *Store) isImported(name imageName) bool {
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
func (s *Store) untilImported(ctx context.Context, name imageName) (_ context.Context, stop func()) {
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

// pinPresent pins the named image if it is here, and the caller is authorized or the
// proofs give the right to it. The resolved name is set whenever it is here.
func (s *Store) pinPresent(name imageName, proofs []string, authorized bool) (*storedImage, resolvedName) {
	s.mu.Lock()
	defer s.mu.Unlock()
	to := s.catalog.Names[name.String()]
	img := s.images[to.Image]
	if img == nil || !authorized && !s.catalog.allows(to.Image, name.repository(), proofs) {
		return nil, to
	}
	img.pins++
	return img, to
}

func (s *Store) pullAndPin(ctx context.Context, name imageName, sources []endpoint, critical bool) (*storedImage, resolvedName, error) {
	// Pods share a pull only if they have the same credentials, and are both critical or both not.
	key := []string{name.String(), strconv.FormatBool(critical)}
	for _, from := range sources {
		for _, c := range from.credentials {
			key = append(key, from.repository, c.fingerprint())
		}
	}
	for {
		result, _, err := s.pulls.do(ctx, strings.Join(key, " "), func(ctx context.Context) (pullResult, error) { return s.pull(ctx, name, sources, critical) })
		if err != nil {
			return nil, resolvedName{}, err
		}
		s.mu.Lock()
		img := s.images[result.Image]
		if img == nil { // collected in the moment since the pull ended
			s.mu.Unlock()
			continue
		}
		img.pins++
		changed := s.catalog.addPull(name, result.resolvedName, result.proofs(sources))
		s.mu.Unlock()
		if changed {
			s.catalogChanged()
		}
		return img, result.resolvedName, nil
	}
}

func (r Request) event(warning bool, reason, message string) {
	if r.Event != nil {
		r.Event(warning, reason, message)
	}
}

func (r Request) refuse(event, reason, message string) error {
	r.event(true, event, message)
	return &Error{Reason: reason, Err: errors.New(message)}
}

// pullResult is the result of a successful pull.
type pullResult struct {
	resolvedName
	// fingerprint is that of the pod's credential that worked, if it took one.
	fingerprint string
}

// proofs returns the grants that this pull earns a pod with these endpoints.
func (p pullResult) proofs(sources []endpoint) []string {
	if p.fingerprint == "" {
		return []string{everyone}
	}
	var proofs []string
	for _, from := range sources {
		for _, c := range from.credentials {
			if c.fingerprint() == p.fingerprint {
				proofs = append(proofs, c.proofs()...)
			}
		}
	}
	return proofs
}

// pull tries each endpoint with the pod's credentials, then with the node's, and
// anonymously if there are none.
func (s *Store) pull(ctx context.Context, name imageName, sources []endpoint, critical bool) (pullResult, error) {
	var failures []string
	// No other endpoint or credential makes an image smaller.
	var noSpace error
	for _, from := range sources {
		fail := func(text string) {
			if from.mirror != nil {
				text = "mirror " + from.host + ": " + text
			}
			if !slices.Contains(failures, text) {
				failures = append(failures, text)
			}
		}
		try := func(c credential, private bool) (resolvedName, bool) {
			if noSpace != nil {
				return resolvedName{}, false
			}
			to, err := s.pullFrom(ctx, name, from, c, &installation{name: name.String(), repository: name.repository(), private: private, critical: critical})
			switch {
			case errors.Is(err, errNoSpace):
				noSpace = err
			case err != nil:
				fail(c.redact(err.Error()))
			case len(failures) > 0:
				s.log.Info("pulled an image after failed tries", "image", name.String(), "failures", failures)
			}
			return to, err == nil
		}
		for _, c := range from.credentials {
			if to, ok := try(c, true); ok {
				return pullResult{to, c.fingerprint()}, nil
			}
		}
		shared, err := nodeCredentials(ctx, s.registries.dockerConfig, from.repository)
		if err != nil {
			fail(err.Error())
		}
		if len(shared)+len(from.credentials) == 0 {
			shared = []credential{{}}
		}
		for _, c := range shared {
			if to, ok := try(c, false); ok {
				return pullResult{resolvedName: to}, nil
			}
		}
		if noSpace != nil {
			return pullResult{}, noSpace
		}
		for _, problem := range from.problems {
			fail(problem)
		}
	}
	return pullResult{}, errors.New(strings.Join(failures, "; "))
}

func (s *Store) pullFrom(ctx context.Context, name imageName, from endpoint, c credential, in *installation) (resolvedName, error) {
	if err := ctx.Err(); err != nil {
		return resolvedName{}, err
	}
	remote, err := s.registries.connect(ctx, from, c)
	if err != nil {
		return resolvedName{}, fmt.Errorf("failed to resolve reference %q: %w", name, err)
	}
	// Registries do not count a HEAD against their rate limits. If it fails, the GET tells why.
	if _, known := s.lookUp(name.String()); known {
		head, err := remote.puller.Head(ctx, remote.reference(name))
		if errors.Is(err, errStalled) {
			return resolvedName{}, fmt.Errorf("failed to resolve reference %q: %w", name, err)
		} else if err == nil {
			if to, known := s.lookUp(name.at(head.Digest.String())); known {
				return to, nil
			}
		}
	}
	top, err := remote.puller.Get(ctx, remote.reference(name))
	if err != nil {
		return resolvedName{}, fmt.Errorf("failed to resolve reference %q: %w", name, err)
	}
	if to, known := s.lookUp(name.at(top.Digest.String())); known {
		return to, nil
	}
	found, err := describe(ctx, remote, top, s.registries.platforms)
	if err != nil {
		return resolvedName{}, err
	}
	in.source = remote
	return resolvedName{Image: found.image.id, Digest: top.Digest.String()}, s.install(ctx, in, found.image, found.blobs)
}

func (s *Store) lookUp(name string) (resolvedName, bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	to, known := s.catalog.Names[name]
	return to, known
}

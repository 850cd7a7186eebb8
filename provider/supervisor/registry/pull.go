package registry

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"

	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/codes"
	"go.opentelemetry.io/otel/trace"
	v1 "k8s.io/api/core/v1"

	"github.com/vkubelet/vkubelet/provider/supervisor/timing"
)

// Puller fills a Store. Its methods may be called concurrently.
type Puller struct {
	client *Client
	store  Store
	log    *slog.Logger
	pulls  Flights[pullResult]
}

// NewPuller makes no request.
func NewPuller(client *Client, store Store, log *slog.Logger) *Puller {
	return &Puller{client: client, store: store, log: log}
}

// Waiters counts the requests that wait for a pull.
func (p *Puller) Waiters() int { return p.pulls.Waiters() }

// Ensure applies the pull policy. It returns the Description.ID of the image, which is pinned,
// and its repository@digest. Unless ctx has ended, its error is an *Error whose event has been sent.
func (p *Puller) Ensure(ctx context.Context, request Request) (id, repoDigest string, err error) {
	// The caller's span gives a tracer that does nothing outside a trace.
	ctx, span := trace.SpanFromContext(ctx).TracerProvider().Tracer("vkubelet").Start(ctx, "pull",
		trace.WithAttributes(attribute.String("container.image.name", request.Name)))
	defer span.End()
	id, repoDigest, err = p.findOrPull(ctx, request)
	if err != nil {
		span.SetStatus(codes.Error, strings.ToValidUTF8(err.Error(), "?"))
	}
	return id, repoDigest, err
}

func (p *Puller) findOrPull(ctx context.Context, request Request) (id, repoDigest string, err error) {
	name, err := ParseName(request.Name)
	if err != nil {
		return "", "", request.refuse("InspectFailed", ReasonInvalidName, fmt.Sprintf("Failed to apply default image tag %q: %v", request.Name, err))
	}
	sources := sync.OnceValue(func() []endpoint {
		var secrets []*v1.Secret
		if request.Secrets != nil {
			secrets = request.Secrets(ctx)
		}
		return p.client.sources(name, keyringOf(secrets))
	})

	if request.Policy != v1.PullAlways {
		to, pinned := p.store.PinPresent(name, func(g Grants) bool { return request.Authorized || g.Allow() })
		if !pinned && to.Image != "" {
			proofs := proofsOf(sources())
			to, pinned = p.store.PinPresent(name, func(g Grants) bool { return g.Allow(proofs...) })
		}
		if pinned {
			trace.SpanFromContext(ctx).SetAttributes(attribute.Bool("vkubelet.image.present", true))
			request.event(false, "Pulled", fmt.Sprintf("Container image %q already present on machine", request.Name))
			return to.Image, name.At(to.Digest), nil
		}
	}
	if request.Policy == v1.PullNever {
		return "", "", request.refuse(ReasonNeverPull, ReasonNeverPull, fmt.Sprintf("Container image %q is not present with pull policy of Never", request.Name))
	}

	request.event(false, "Pulling", fmt.Sprintf("Pulling image %q", request.Name))
	began := time.Now()
	to, size, err := p.pullAndPin(ctx, name, sources(), request.Critical)
	if timing.PullImage.Record(ctx, began, err) != nil {
		if ctx.Err() != nil {
			return "", "", ctx.Err()
		}
		err = fmt.Errorf("failed to pull and unpack image %q: %w", name, err)
		if request.Advice != "" {
			err = fmt.Errorf("%w; %s", err, request.Advice)
		}
		request.event(true, "Failed", fmt.Sprintf("Failed to pull image %q: %v", request.Name, err))
		return "", "", &Error{Reason: ReasonPull, Err: err}
	}
	took := time.Since(began).Truncate(time.Millisecond)
	request.event(false, "Pulled", fmt.Sprintf("Successfully pulled image %q in %v (%v including waiting). Image size: %d bytes.", request.Name, took, took, size))
	return to.Image, name.At(to.Digest), nil
}

func (p *Puller) pullAndPin(ctx context.Context, name Name, sources []endpoint, critical bool) (_ Resolved, size int64, _ error) {
	// Pods share a pull only if they have the same credentials, and are both critical or both not.
	key := []string{name.String(), strconv.FormatBool(critical)}
	for _, from := range sources {
		for _, c := range from.credentials {
			key = append(key, from.repository, c.fingerprint())
		}
	}
	for {
		result, _, err := p.pulls.Do(ctx, strings.Join(key, " "), func(ctx context.Context) (pullResult, error) { return p.pull(ctx, name, sources, critical) })
		if err != nil {
			return Resolved{}, 0, err
		}
		// The image may have been collected in the moment since the pull ended.
		if size, pinned := p.store.PinPulled(name, result.Resolved, result.proofs(sources)); pinned {
			return result.Resolved, size, nil
		}
	}
}

// pullResult is the result of a successful pull.
type pullResult struct {
	Resolved
	// fingerprint is that of the pod's credential that worked, if it took one.
	fingerprint string
}

// proofs returns the grants that this pull earns a pod with these endpoints.
func (r pullResult) proofs(sources []endpoint) []string {
	if r.fingerprint == "" {
		return []string{Everyone}
	}
	var proofs []string
	for _, from := range sources {
		for _, c := range from.credentials {
			if c.fingerprint() == r.fingerprint {
				proofs = append(proofs, c.proofs()...)
			}
		}
	}
	return proofs
}

// pull tries each endpoint with the pod's credentials, then with the node's, and
// anonymously if there are none.
func (p *Puller) pull(ctx context.Context, name Name, sources []endpoint, critical bool) (pullResult, error) {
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
		try := func(c credential, private bool) (Resolved, bool) {
			if noSpace != nil {
				return Resolved{}, false
			}
			to, err := p.pullFrom(ctx, from, c, Download{Name: name, Private: private, Critical: critical})
			switch {
			case errors.Is(err, ErrNoSpace):
				noSpace = err
			case err != nil:
				fail(c.redact(err.Error()))
			case len(failures) > 0:
				p.log.Info("pulled an image after failed tries", "image", name.String(), "failures", failures)
			}
			return to, err == nil
		}
		for _, c := range from.credentials {
			if to, ok := try(c, true); ok {
				return pullResult{to, c.fingerprint()}, nil
			}
		}
		shared, err := nodeCredentials(ctx, p.client.dockerConfig, from.repository)
		if err != nil {
			fail(err.Error())
		}
		if len(shared)+len(from.credentials) == 0 {
			shared = []credential{{}}
		}
		for _, c := range shared {
			if to, ok := try(c, false); ok {
				return pullResult{Resolved: to}, nil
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

func (p *Puller) pullFrom(ctx context.Context, from endpoint, c credential, download Download) (Resolved, error) {
	name := download.Name
	if err := ctx.Err(); err != nil {
		return Resolved{}, err
	}
	remote, err := p.client.connect(ctx, from, c)
	if err != nil {
		return Resolved{}, fmt.Errorf("failed to resolve reference %q: %w", name, err)
	}
	// Registries do not count a HEAD against their rate limits. If it fails, the GET tells why.
	if _, known := p.store.LookUp(name.String()); known {
		head, err := remote.puller.Head(ctx, remote.reference(name))
		if errors.Is(err, errStalled) {
			return Resolved{}, fmt.Errorf("failed to resolve reference %q: %w", name, err)
		} else if err == nil {
			if to, known := p.store.LookUp(name.At(head.Digest.String())); known {
				return to, nil
			}
		}
	}
	top, err := remote.puller.Get(ctx, remote.reference(name))
	if err != nil {
		return Resolved{}, fmt.Errorf("failed to resolve reference %q: %w", name, err)
	}
	if to, known := p.store.LookUp(name.At(top.Digest.String())); known {
		return to, nil
	}
	found, err := Describe(ctx, remote, top, p.client.Platforms)
	if err != nil {
		return Resolved{}, err
	}
	download.Source = remote
	download.Image = found
	return Resolved{Image: found.ID, Digest: top.Digest.String()}, p.store.Install(ctx, download)
}

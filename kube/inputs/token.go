package inputs

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"sync"
	"time"

	"golang.org/x/sync/singleflight"
	authenticationv1 "k8s.io/api/authentication/v1"
	v1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/utils/ptr"

	"github.com/vkubelet/vkubelet/kube"
)

const (
	defaultTokenSeconds = 3600
	maxTokenAge         = 24 * time.Hour
	renewalJitter       = 10 * time.Second
)

// tokenSpec identifies one of a pod's tokens. An empty audience is the API server's.
type tokenSpec struct {
	audience string
	seconds  int64
}

// token is a service-account token that renews itself from its first use on.
type token struct {
	pod    *podInputs
	spec   tokenSpec
	flight singleflight.Group

	mu    sync.Mutex
	value authenticationv1.TokenRequestStatus
	// expires and due are on the wall clock, which runs on while the machine sleeps.
	expires, due time.Time
	// timer is nil until the first request ends.
	timer   *time.Timer
	backoff wait.Backoff
}

// Token returns a token for a CSI driver of a pod that For has been given. It is kept and renewed as the pod's own are.
func (r *Resolver) Token(ctx context.Context, pod types.UID, request storagev1.TokenRequest) (authenticationv1.TokenRequestStatus, error) {
	r.mu.Lock()
	p := r.pods[pod]
	r.mu.Unlock()
	if p == nil {
		return authenticationv1.TokenRequestStatus{}, errors.New("failed to fetch token: the API server has not confirmed that the pod is this node's")
	}
	return p.tokenFor(ctx, request.Audience, request.ExpirationSeconds)
}

func (p *podInputs) token(ctx context.Context, projection *v1.ServiceAccountTokenProjection) (string, error) {
	granted, err := p.tokenFor(ctx, projection.Audience, projection.ExpirationSeconds)
	return granted.Token, err
}

func (p *podInputs) tokenFor(ctx context.Context, audience string, seconds *int64) (authenticationv1.TokenRequestStatus, error) {
	spec := tokenSpec{audience: audience, seconds: ptr.Deref(seconds, defaultTokenSeconds)}
	p.mu.Lock()
	if p.released() {
		p.mu.Unlock()
		return authenticationv1.TokenRequestStatus{}, errReleased
	}
	t := p.tokens[spec]
	if t == nil {
		t = &token{pod: p, spec: spec, backoff: outageBackoff()}
		if p.tokens == nil {
			p.tokens = map[tokenSpec]*token{}
		}
		p.tokens[spec] = t
	}
	p.mu.Unlock()

	value, err := t.get(ctx)
	if err != nil {
		return authenticationv1.TokenRequestStatus{}, fmt.Errorf("failed to fetch token: %w", err)
	}
	return value, nil
}

func (t *token) get(ctx context.Context) (authenticationv1.TokenRequestStatus, error) {
	t.mu.Lock()
	if time.Now().Before(t.expires) {
		defer t.mu.Unlock()
		return t.value, nil
	}
	// The lock is still held, so a request cannot finish between the check above and this call, and be sent twice.
	done := t.startRenewal()
	t.mu.Unlock()
	select {
	case result := <-done:
		return result.Val.(authenticationv1.TokenRequestStatus), result.Err
	case <-ctx.Done():
		return authenticationv1.TokenRequestStatus{}, ctx.Err()
	}
}

func (t *token) startRenewal() <-chan singleflight.Result {
	return t.flight.DoChan("", func() (any, error) { return t.renew() })
}

func (t *token) renew() (authenticationv1.TokenRequestStatus, error) {
	asked := time.Now().Round(0)
	granted, err := kube.Request(t.pod.ctx, t.ask)

	t.mu.Lock()
	// The timer set below must start a request of its own, not join this one.
	t.flight.Forget("")
	if t.pod.released() {
		t.mu.Unlock()
		return authenticationv1.TokenRequestStatus{}, errReleased
	}
	first := t.timer == nil
	if err != nil {
		t.schedule(t.backoff.Step())
		t.mu.Unlock()
		pod := t.pod.pod.Load()
		t.pod.resolver.opts.Log.Warn("cannot get a service-account token; retrying", "pod", pod.Namespace+"/"+pod.Name, "error", err)
		return authenticationv1.TokenRequestStatus{}, err
	}
	// The server may grant less than was asked. Its expiry time is not used, because our clock may be wrong.
	lifetime := time.Duration(ptr.Deref(granted.Spec.ExpirationSeconds, t.spec.seconds)) * time.Second
	t.value, t.expires = granted.Status, asked.Add(lifetime)
	t.backoff = outageBackoff()
	t.schedule(renewalAge(lifetime))
	t.mu.Unlock()

	if !first {
		t.pod.changed()
	}
	return granted.Status, nil
}

func (t *token) ask(ctx context.Context) (*authenticationv1.TokenRequest, error) {
	pod := t.pod.pod.Load()
	spec := authenticationv1.TokenRequestSpec{
		ExpirationSeconds: new(t.spec.seconds),
		BoundObjectRef:    &authenticationv1.BoundObjectReference{APIVersion: "v1", Kind: "Pod", Name: pod.Name, UID: pod.UID},
	}
	if t.spec.audience != "" {
		spec.Audiences = []string{t.spec.audience}
	}
	accounts := t.pod.resolver.opts.Client.CoreV1().ServiceAccounts(pod.Namespace)
	return accounts.CreateToken(ctx, pod.Spec.ServiceAccountName, &authenticationv1.TokenRequest{Spec: spec}, metav1.CreateOptions{})
}

func renewalAge(lifetime time.Duration) time.Duration {
	return max(min(lifetime/5*4, maxTokenAge)-rand.N(renewalJitter), time.Second)
}

// schedule sets the time of the next request. The caller holds the lock.
func (t *token) schedule(after time.Duration) {
	if t.timer != nil {
		t.timer.Stop()
	}
	t.due = time.Now().Round(0).Add(after)
	t.timer = time.AfterFunc(after, func() { t.startRenewal() })
}

// catchUp fires a timer that is late because it stood still while the machine slept.
func (t *token) catchUp() {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.timer != nil && time.Now().After(t.due) && t.timer.Stop() {
		t.timer.Reset(0)
	}
}

func (t *token) stop() {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.timer != nil {
		t.timer.Stop()
	}
}

// Package auth asks the API server who a client of the kubelet API is, and what it may do.
//
// It behaves like the kubelet's delegated authentication and authorisation. The library for
// those, k8s.io/apiserver, would bring CEL and much else into the agent and the keeper.
package auth

import (
	"context"
	"crypto/hmac"
	"crypto/rand"
	"crypto/sha256"
	"encoding/base64"
	"encoding/json"
	"errors"
	"net/http"
	"slices"
	"strings"
	"time"
	"unicode/utf8"

	"golang.org/x/sync/singleflight"
	authenticationv1 "k8s.io/api/authentication/v1"
	authorizationv1 "k8s.io/api/authorization/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/cache"
	utilnet "k8s.io/apimachinery/pkg/util/net"
	"k8s.io/apimachinery/pkg/util/wait"
	authenticationv1client "k8s.io/client-go/kubernetes/typed/authentication/v1"
	authorizationv1client "k8s.io/client-go/kubernetes/typed/authorization/v1"
	"k8s.io/streaming/pkg/httpstream/wsstream"

	"github.com/vkubelet/vkubelet/kube"
)

const (
	// The lifetimes of cached answers are the kubelet's defaults.
	tokenTTL   = 2 * time.Minute
	allowedTTL = 5 * time.Minute
	deniedTTL  = 30 * time.Second

	anonymousUser        = "system:anonymous"
	authenticatedGroup   = "system:authenticated"
	unauthenticatedGroup = "system:unauthenticated"

	// A browser cannot set the Authorization header of a WebSocket, so it offers its token as a subprotocol.
	protocolHeader      = "Sec-WebSocket-Protocol"
	tokenProtocolPrefix = "base64url.bearer.authorization.k8s.io."
)

// Delegate authenticates and authorises requests. It is safe for concurrent use.
type Delegate struct {
	clientCA      *ClientCA
	tokenReviews  authenticationv1client.TokenReviewInterface
	accessReviews authorizationv1client.SubjectAccessReviewInterface
	users         *reviewCache[*authenticationv1.UserInfo]
	decisions     *reviewCache[bool]
}

// New makes a Delegate. If clientCA is nil, it accepts only tokens.
func New(tokens authenticationv1client.TokenReviewsGetter, access authorizationv1client.SubjectAccessReviewsGetter, clientCA *ClientCA) *Delegate {
	return &Delegate{
		clientCA: clientCA, tokenReviews: tokens.TokenReviews(), accessReviews: access.SubjectAccessReviews(),
		users: newReviewCache[*authenticationv1.UserInfo](), decisions: newReviewCache[bool](),
	}
}

// Authenticate returns the user of the first valid credential: the client certificate, the
// bearer token or a WebSocket's token. With none it returns nil, and why any were refused.
// It removes the tokens from the request, because the streaming library quotes headers in errors.
func (d *Delegate) Authenticate(r *http.Request) (*authenticationv1.UserInfo, error) {
	bearerToken := takeBearerToken(r.Header)
	webSocketToken, protocolErr := takeWebSocketToken(r)
	user, err := d.clientCA.userOf(r.TLS)
	for _, token := range []string{bearerToken, webSocketToken} {
		if user == nil && token != "" {
			var tokenErr error
			user, tokenErr = d.reviewToken(r.Context(), token)
			err = errors.Join(err, tokenErr)
		}
	}
	if user == nil {
		return nil, errors.Join(err, protocolErr)
	}
	user = user.DeepCopy()
	if user.Username != anonymousUser && !slices.Contains(user.Groups, authenticatedGroup) && !slices.Contains(user.Groups, unauthenticatedGroup) {
		user.Groups = append(user.Groups, authenticatedGroup)
	}
	return user, nil
}

func takeBearerToken(header http.Header) string {
	words := strings.SplitN(strings.TrimSpace(header.Get("Authorization")), " ", 3)
	header.Del("Authorization")
	if len(words) < 2 || !strings.EqualFold(words[0], "bearer") {
		return ""
	}
	return words[1]
}

func takeWebSocketToken(r *http.Request) (string, error) {
	var tokens, protocols []string
	for protocol := range strings.SplitSeq(strings.Join(r.Header.Values(protocolHeader), ","), ",") {
		if rest, isToken := strings.CutPrefix(strings.TrimSpace(protocol), tokenProtocolPrefix); isToken {
			tokens = append(tokens, rest)
		} else {
			protocols = append(protocols, rest)
		}
	}
	if len(tokens) == 0 || !wsstream.IsWebSocketRequest(r) {
		return "", nil
	}
	r.Header.Set(protocolHeader, strings.Join(protocols, ","))
	token, err := base64.RawURLEncoding.DecodeString(tokens[0])
	if err != nil || !utf8.Valid(token) || len(tokens) > 1 || len(protocols) == 0 {
		return "", errors.New("a WebSocket must offer one token, in unpadded base64url, and another subprotocol")
	}
	return string(token), nil
}

// reviewToken names no audience, so the token must be one for the API server itself.
func (d *Delegate) reviewToken(ctx context.Context, token string) (*authenticationv1.UserInfo, error) {
	user, err := d.users.get(ctx, []byte(token), func(ctx context.Context) (*authenticationv1.UserInfo, time.Duration, error) {
		review, err := d.tokenReviews.Create(ctx, &authenticationv1.TokenReview{Spec: authenticationv1.TokenReviewSpec{Token: token}}, metav1.CreateOptions{})
		switch {
		case err != nil:
			return nil, 0, err
		case review.Status.Authenticated:
			return new(review.Status.User), tokenTTL, nil
		case review.Status.Error != "":
			// The server's own authenticator may have failed, so this is not cached.
			return nil, 0, errors.New(review.Status.Error)
		}
		return nil, tokenTTL, nil
	})
	if user == nil && err == nil {
		err = errors.New("invalid bearer token")
	}
	return user, err
}

// Authorize reports whether the user may act on the resource. An error means that this is not known.
func (d *Delegate) Authorize(ctx context.Context, user *authenticationv1.UserInfo, resource authorizationv1.ResourceAttributes) (bool, error) {
	spec := authorizationv1.SubjectAccessReviewSpec{
		User: user.Username, UID: user.UID, Groups: user.Groups, Extra: map[string]authorizationv1.ExtraValue{}, ResourceAttributes: &resource,
	}
	for key, values := range user.Extra {
		spec.Extra[key] = authorizationv1.ExtraValue(values)
	}
	question, err := json.Marshal(spec)
	if err != nil {
		return false, err
	}
	return d.decisions.get(ctx, question, func(ctx context.Context) (bool, time.Duration, error) {
		review, err := d.accessReviews.Create(ctx, &authorizationv1.SubjectAccessReview{Spec: spec}, metav1.CreateOptions{})
		switch {
		case err != nil:
			return false, 0, err
		case review.Status.Allowed && review.Status.Denied:
			return false, 0, errors.New("the SubjectAccessReview both allows and denies the request")
		case review.Status.Allowed:
			return true, allowedTTL, nil
		}
		return false, deniedTTL, nil
	})
}

const (
	cacheSize = 8192
	// reviewTimeout bounds one review with its retries.
	reviewTimeout = 10 * time.Second
	reviewTries   = 5
)

// reviewFunc asks the API server once, and says how long the answer may be cached.
type reviewFunc[Answer any] func(context.Context) (Answer, time.Duration, error)

// reviewCache keeps the API server's answers to one kind of review. It never keeps an error.
type reviewCache[Answer any] struct {
	// hashKey makes the cache's keys, so that they are short and reveal no token.
	hashKey  []byte
	answers  *cache.LRUExpireCache
	inFlight singleflight.Group
}

func newReviewCache[Answer any]() *reviewCache[Answer] {
	return &reviewCache[Answer]{hashKey: []byte(rand.Text()), answers: cache.NewLRUExpireCache(cacheSize)}
}

// get shares one review among the callers that ask the same question at the same time.
// A caller that leaves does not cancel it for the others.
func (c *reviewCache[Answer]) get(ctx context.Context, question []byte, review reviewFunc[Answer]) (Answer, error) {
	hash := hmac.New(sha256.New, c.hashKey)
	hash.Write(question)
	key := string(hash.Sum(nil))
	done := c.inFlight.DoChan(key, func() (any, error) {
		if answer, found := c.answers.Get(key); found {
			return answer, nil
		}
		answer, ttl, err := review.withRetries(context.WithoutCancel(ctx))
		if err == nil {
			c.answers.Add(key, answer, ttl)
		}
		return answer, err
	})
	select {
	case result := <-done:
		return result.Val.(Answer), result.Err
	case <-ctx.Done():
		var none Answer
		return none, ctx.Err()
	}
}

func (review reviewFunc[Answer]) withRetries(ctx context.Context) (Answer, time.Duration, error) {
	ctx, cancel := context.WithTimeout(ctx, reviewTimeout)
	defer cancel()
	backoff := wait.Backoff{Duration: 500 * time.Millisecond, Factor: 1.5, Jitter: 0.2, Steps: reviewTries}
	for {
		answer, ttl, err := review(ctx)
		if !isTransient(err) || backoff.Steps == 1 || !kube.Sleep(ctx, backoff.Step()) {
			return answer, ttl, err
		}
	}
}

// isTransient leaves out a refused connection, so that a client hears at once that the API server is down.
func isTransient(err error) bool {
	_, askedToWait := apierrors.SuggestsClientDelay(err)
	return askedToWait || utilnet.IsConnectionReset(err) || utilnet.IsHTTP2ConnectionLost(err) ||
		apierrors.IsInternalError(err) || apierrors.IsTimeout(err) || apierrors.IsTooManyRequests(err)
}

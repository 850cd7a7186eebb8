package auth

import (
	"context"
	"crypto/hmac"
	"crypto/rand"
	"crypto/sha256"
	"time"

	"golang.org/x/sync/singleflight"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/util/cache"
	utilnet "k8s.io/apimachinery/pkg/util/net"
	"k8s.io/apimachinery/pkg/util/wait"

	"github.com/vkubelet/vkubelet/kube"
)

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

package auth

import (
	"context"
	"encoding/base64"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"github.com/google/go-cmp/cmp"
	authenticationv1 "k8s.io/api/authentication/v1"
	authorizationv1 "k8s.io/api/authorization/v1"
	authenticationv1client "k8s.io/client-go/kubernetes/typed/authentication/v1"
	authorizationv1client "k8s.io/client-go/kubernetes/typed/authorization/v1"
	"k8s.io/client-go/rest"
)

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func equal[T any](t *testing.T, what string, want, got T) {
	t.Helper()
	if diff := cmp.Diff(want, got); diff != "" {
		t.Errorf("%s (-want +got):\n%s", what, diff)
	}
}

// apiServer answers the real typed clients without a socket, so that it works on a fake clock.
type apiServer struct {
	requests atomic.Int32
	delay    time.Duration
	// failure and status, if set, replace the answer.
	failure    error
	status     int
	lastAccess authorizationv1.SubjectAccessReviewSpec
}

func alice() authenticationv1.UserInfo {
	return authenticationv1.UserInfo{Username: "alice", UID: "7", Groups: []string{"staff"}, Extra: map[string]authenticationv1.ExtraValue{"scope": {"a", "b"}}}
}

func (s *apiServer) RoundTrip(r *http.Request) (*http.Response, error) {
	s.requests.Add(1)
	select {
	case <-time.After(s.delay):
	case <-r.Context().Done():
		return nil, r.Context().Err()
	}
	w := httptest.NewRecorder()
	w.Header().Set("Content-Type", "application/json")
	var err error
	switch {
	case s.failure != nil:
		return nil, s.failure
	case s.status != 0:
		w.WriteHeader(s.status)
	case strings.HasSuffix(r.URL.Path, "/tokenreviews"):
		err = answer(w, r, reviewToken)
	default:
		err = answer(w, r, s.reviewAccess)
	}
	return w.Result(), err
}

func answer[Review any](w io.Writer, r *http.Request, decide func(*Review)) error {
	var review Review
	if err := json.NewDecoder(r.Body).Decode(&review); err != nil {
		return err
	}
	decide(&review)
	return json.NewEncoder(w).Encode(&review)
}

func reviewToken(review *authenticationv1.TokenReview) {
	status := &review.Status
	// The user is filled in even for a bad token, and must then be ignored.
	status.Authenticated, status.User = true, alice()
	switch review.Spec.Token {
	case "good":
	case "grouped":
		status.User.Groups = []string{authenticatedGroup, "staff"}
	case "ungrouped":
		status.User.Groups = []string{unauthenticatedGroup}
	case "anonymous":
		status.User.Username = anonymousUser
	case "unverifiable":
		status.Authenticated, status.Error = false, "the token webhook is down"
	default:
		status.Authenticated = false
	}
	if len(review.Spec.Audiences) > 0 { // every token here is for the API server alone
		status.Authenticated = false
	}
}

func (s *apiServer) reviewAccess(review *authorizationv1.SubjectAccessReview) {
	s.lastAccess = review.Spec
	subresource := review.Spec.ResourceAttributes.Subresource
	review.Status.Allowed = subresource == "allowed" || subresource == "both"
	review.Status.Denied = subresource == "denied" || subresource == "both"
}

func newDelegate(t *testing.T, clientCA *ClientCA) (*Delegate, *apiServer) {
	server := &apiServer{}
	config, client := &rest.Config{Host: "http://api.invalid", QPS: -1}, &http.Client{Transport: server}
	config.ContentType = "application/json"
	tokens, tokensErr := authenticationv1client.NewForConfigAndClient(config, client)
	access, accessErr := authorizationv1client.NewForConfigAndClient(config, client)
	must(t, errors.Join(tokensErr, accessErr))
	return New(tokens, access, clientCA), server
}

func requestWith(ctx context.Context, authorization string) *http.Request {
	request := httptest.NewRequestWithContext(ctx, http.MethodGet, "/pods", nil)
	request.Header.Set("Authorization", authorization)
	return request
}

// ask takes "token <token>" or "access <subresource>", and reports whether the answer is yes.
func ask(ctx context.Context, d *Delegate, question string) (bool, error) {
	if token, isToken := strings.CutPrefix(question, "token "); isToken {
		user, err := d.Authenticate(requestWith(ctx, "Bearer "+token))
		return user != nil, err
	}
	return d.Authorize(ctx, new(alice()), authorizationv1.ResourceAttributes{Subresource: strings.TrimPrefix(question, "access ")})
}

func TestBearerTokens(t *testing.T) {
	d, _ := newDelegate(t, nil)
	for header, want := range map[string]string{
		"Bearer good":         "alice [staff system:authenticated]",
		" bearer good more":   "alice [staff system:authenticated]",
		"Bearer grouped":      "alice [system:authenticated staff]",
		"Bearer ungrouped":    "alice [system:unauthenticated]",
		"Bearer anonymous":    "system:anonymous [staff]",
		"Bearer bad":          "invalid bearer token",
		"Bearer unverifiable": "the token webhook is down",
		"":                    "<nil>",
		"Bearer":              "<nil>",
		"Bearer  good":        "<nil>",
		"Basic good":          "<nil>",
	} {
		request := requestWith(t.Context(), header)
		user, err := d.Authenticate(request)
		got := fmt.Sprint(err)
		if user != nil {
			got = fmt.Sprint(user.Username, " ", user.Groups)
		}
		equal(t, header, want, got)
		equal(t, "the header that is left", "", request.Header.Get("Authorization"))
	}
}

func TestWebSocketTokens(t *testing.T) {
	d, _ := newDelegate(t, nil)
	offer := func(token string) string {
		return tokenProtocolPrefix + base64.RawURLEncoding.EncodeToString([]byte(token))
	}
	for name, tc := range map[string]struct {
		upgrade  string
		headers  []string
		accepted bool
		left     string
	}{
		"beside a protocol": {"websocket", []string{offer("good") + ", v5"}, true, "v5"},
		"in another header": {"websocket", []string{"v5, v4", offer("good")}, true, "v5,v4"},
		"bad":               {"websocket", []string{offer("bad"), "v5"}, false, "v5"},
		"alone":             {"websocket", []string{offer("good")}, false, ""},
		"twice":             {"websocket", []string{offer("good"), offer("good"), "v5"}, false, "v5"},
		"badly encoded":     {"websocket", []string{offer("good") + "==", "v5"}, false, "v5"},
		"over SPDY":         {"SPDY/3.1", []string{"v5", offer("good")}, false, "v5"},
	} {
		request := requestWith(t.Context(), "")
		request.Header.Set("Connection", "Upgrade")
		request.Header.Set("Upgrade", tc.upgrade)
		request.Header[http.CanonicalHeaderKey(protocolHeader)] = tc.headers
		user, _ := d.Authenticate(request)
		equal(t, name, tc.accepted, user != nil)
		equal(t, name+": the protocols that are left", tc.left, request.Header.Get(protocolHeader))
	}
}

func TestAccessReviewNamesTheWholeUser(t *testing.T) {
	d, server := newDelegate(t, nil)
	user, err := d.Authenticate(requestWith(t.Context(), "Bearer good"))
	must(t, err)
	resource := authorizationv1.ResourceAttributes{Verb: "get", Version: "v1", Resource: "nodes", Subresource: "allowed", Name: "edge"}
	authorize := func() {
		_, err := d.Authorize(t.Context(), user, resource)
		must(t, err)
	}
	authorize()
	equal(t, "the review", authorizationv1.SubjectAccessReviewSpec{
		User: "alice", UID: "7", Groups: []string{"staff", authenticatedGroup},
		Extra: map[string]authorizationv1.ExtraValue{"scope": {"a", "b"}}, ResourceAttributes: &resource,
	}, server.lastAccess)

	for name, change := range map[string]func(){
		"name":  func() { user.Username = "bob" },
		"UID":   func() { user.UID = "8" },
		"group": func() { user.Groups[0] = "guests" },
		"extra": func() { user.Extra["scope"][0] = "c" },
		"verb":  func() { resource.Verb = "create" },
	} {
		server.requests.Store(0)
		change()
		authorize()
		equal(t, "reviews for another "+name, 1, server.requests.Load())
	}
	again, err := d.Authenticate(requestWith(t.Context(), "Bearer good"))
	must(t, err)
	equal(t, "the cached user, after a caller changed its copy", alice().Extra, again.Extra)
}

func TestAnswersOutliveTheAPIServerForTheKubeletsLifetimes(t *testing.T) {
	for question, tc := range map[string]struct {
		yes bool
		ttl time.Duration
	}{
		"token good":         {true, 2 * time.Minute},
		"token bad":          {false, 2 * time.Minute},
		"token unverifiable": {false, 0},
		"access allowed":     {true, 5 * time.Minute},
		"access denied":      {false, 30 * time.Second},
		"access no-opinion":  {false, 30 * time.Second},
		"access both":        {false, 0},
	} {
		synctest.Test(t, func(t *testing.T) {
			d, server := newDelegate(t, nil)
			yes, _ := ask(t.Context(), d, question)
			equal(t, question, tc.yes, yes)
			server.failure = syscall.ECONNREFUSED
			if tc.ttl > 0 {
				time.Sleep(tc.ttl - time.Second)
				yes, _ = ask(t.Context(), d, question)
				equal(t, question+", from the cache", tc.yes, yes)
				equal(t, question+": reviews", 1, server.requests.Load())
				time.Sleep(2 * time.Second)
			}
			if yes, err := ask(t.Context(), d, question); yes || !errors.Is(err, syscall.ECONNREFUSED) {
				t.Errorf("%s, after its lifetime: got %v, %v", question, yes, err)
			}
		})
	}
}

func TestFailuresAreRetriedIfTransientAndNeverCached(t *testing.T) {
	for name, tc := range map[string]struct {
		failure error
		status  int
		delay   time.Duration
		tries   int32
	}{
		"refused":      {failure: syscall.ECONNREFUSED, tries: 1},
		"forbidden":    {status: http.StatusForbidden, tries: 1},
		"silent":       {delay: time.Hour, tries: 1},
		"reset":        {failure: syscall.ECONNRESET, tries: 5},
		"lost":         {failure: errors.New("http2: client connection lost"), tries: 5},
		"broken":       {status: http.StatusInternalServerError, tries: 5},
		"overloaded":   {status: http.StatusTooManyRequests, tries: 5},
		"timed out":    {status: http.StatusGatewayTimeout, tries: 5},
		"slow to fail": {status: http.StatusInternalServerError, delay: 4 * time.Second, tries: 3},
	} {
		for _, question := range []string{"token good", "access allowed"} {
			synctest.Test(t, func(t *testing.T) {
				d, server := newDelegate(t, nil)
				server.failure, server.status, server.delay = tc.failure, tc.status, tc.delay
				began := time.Now()
				yes, err := ask(t.Context(), d, question)
				if took := time.Since(began); yes || err == nil || took > 10*time.Second || server.requests.Load() != tc.tries {
					t.Errorf("%s, %s: got %v, %v after %s and %d tries", question, name, yes, err, took, server.requests.Load())
				}
				server.failure, server.status, server.delay = nil, 0, 0
				if yes, err := ask(t.Context(), d, question); !yes {
					t.Errorf("%s, once no longer %s: %v", question, name, err)
				}
			})
		}
	}
}

func TestConcurrentCallersShareAReviewThatOutlastsTheFirst(t *testing.T) {
	for _, question := range []string{"token good", "access allowed"} {
		synctest.Test(t, func(t *testing.T) {
			d, server := newDelegate(t, nil)
			server.delay = 5 * time.Second
			impatient, cancel := context.WithTimeout(t.Context(), time.Second)
			defer cancel()
			if yes, err := ask(impatient, d, question); yes || !errors.Is(err, context.DeadlineExceeded) {
				t.Errorf("%s, for the caller that left: got %v, %v", question, yes, err)
			}
			var callers sync.WaitGroup
			for range 20 {
				callers.Go(func() {
					if yes, err := ask(t.Context(), d, question); !yes {
						t.Errorf("%s: %v", question, err)
					}
				})
			}
			callers.Wait()
			equal(t, question+": reviews", 1, server.requests.Load())
		})
	}
}

func TestCacheIsBoundedAndHoldsNoToken(t *testing.T) {
	fill := func(count int) []any {
		c := newReviewCache[bool]()
		for i := range count {
			_, err := c.get(t.Context(), fmt.Append(nil, "secret-token-", i), func(context.Context) (bool, time.Duration, error) { return true, time.Hour, nil })
			must(t, err)
		}
		return c.answers.Keys()
	}
	equal(t, "entries", cacheSize, len(fill(cacheSize+10)))
	if one, other := fill(1)[0].(string), fill(1)[0].(string); strings.Contains(one, "secret-token") || one == other {
		t.Errorf("two caches keep a token under %q and %q", one, other)
	}
}

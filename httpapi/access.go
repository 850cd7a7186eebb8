package httpapi

import (
	"cmp"
	"context"
	"net/http"
	"time"

	"k8s.io/apiserver/pkg/authentication/user"
	"k8s.io/apiserver/pkg/authorization/authorizer"
)

const authorizeTimeout = 10 * time.Second

// access is the permission on this Node that a route needs.
type access struct {
	// verb follows the HTTP method if empty.
	verb string
	// subresources are tried in order, and one is enough.
	subresources []string
}

func anyOf(subresources ...string) access { return access{subresources: subresources} }

type userKey struct{}

func (k *kubelet) authenticated(next http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		response, ok, err := k.Authenticator.AuthenticateRequest(r)
		if err != nil {
			k.Log.WarnContext(r.Context(), "kubelet API client not authenticated", "client", r.RemoteAddr, "error", err)
		}
		if err != nil || !ok {
			k.refuse(w, r, refusef(http.StatusUnauthorized, "Unauthorized"))
			return
		}
		r.Header.Del("Authorization") // the streaming library quotes headers in its errors
		next.ServeHTTP(w, r.WithContext(context.WithValue(r.Context(), userKey{}, response.User)))
	})
}

func (k *kubelet) authorize(r *http.Request, need access) error {
	ctx, cancel := context.WithTimeout(r.Context(), authorizeTimeout)
	defer cancel()
	who := ctx.Value(userKey{}).(user.Info)
	verb := cmp.Or(need.verb, verbOf(r.Method))
	for _, subresource := range need.subresources {
		decision, _, err := k.Authorizer.Authorize(ctx, authorizer.AttributesRecord{
			User:            who,
			Verb:            verb,
			APIVersion:      "v1",
			Resource:        "nodes",
			Subresource:     subresource,
			Name:            k.NodeName,
			ResourceRequest: true,
			Path:            r.URL.Path,
		})
		if err != nil {
			k.logFailure(r, err)
			return refusef(http.StatusInternalServerError, "Authorization error (user=%s, verb=%s, resource=nodes, subresource=%s)", who.GetName(), verb, subresource)
		}
		if decision == authorizer.DecisionAllow {
			return nil
		}
	}
	return refusef(http.StatusForbidden, "Forbidden (user=%s, verb=%s, resource=nodes, subresource(s)=%v)", who.GetName(), verb, need.subresources)
}

func verbOf(method string) string {
	switch method {
	case http.MethodGet:
		return "get"
	case http.MethodPost:
		return "create"
	case http.MethodPut:
		return "update"
	case http.MethodPatch:
		return "patch"
	case http.MethodDelete:
		return "delete"
	}
	return ""
}

// Package auth asks the API server who a client of the kubelet API is, and what it may do.
package auth

import (
	"errors"
	"fmt"
	"time"

	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/apiserver/pkg/authentication/authenticator"
	"k8s.io/apiserver/pkg/authentication/authenticatorfactory"
	"k8s.io/apiserver/pkg/authorization/authorizer"
	"k8s.io/apiserver/pkg/authorization/authorizerfactory"
	authorizationcel "k8s.io/apiserver/pkg/authorization/cel"
	"k8s.io/client-go/kubernetes"
)

// The lifetimes of cached answers are the kubelet's defaults.
const (
	tokenTTL      = 2 * time.Minute
	allowedTTL    = 5 * time.Minute
	deniedTTL     = 30 * time.Second
	reviewTimeout = 10 * time.Second
)

// New returns an authenticator that accepts a client certificate signed by
// clientCA (if nil, none is accepted) or a token that a TokenReview
// confirms, and an authorizer that asks by SubjectAccessReview. Nobody is anonymous.
func New(client kubernetes.Interface, clientCA *ClientCA) (authenticator.Request, authorizer.Authorizer, error) {
	retry := &wait.Backoff{Duration: 500 * time.Millisecond, Factor: 1.5, Jitter: 0.2, Steps: 5}
	config := authenticatorfactory.DelegatingAuthenticatorConfig{
		TokenAccessReviewClient:  client.AuthenticationV1(),
		TokenAccessReviewTimeout: reviewTimeout,
		WebhookRetryBackoff:      retry,
		CacheTTL:                 tokenTTL,
	}
	if clientCA != nil {
		config.ClientCertificateCAContentProvider = clientCA
	}
	authn, _, err := config.New()
	if err != nil {
		return nil, nil, fmt.Errorf("setting up authentication: %w", err)
	}
	authz, err := authorizerfactory.DelegatingAuthorizerConfig{
		SubjectAccessReviewClient: client.AuthorizationV1(),
		Compiler:                  noExpressions{},
		AllowCacheTTL:             allowedTTL,
		DenyCacheTTL:              deniedTTL,
		WebhookRetryBackoff:       retry,
	}.New()
	if err != nil {
		return nil, nil, fmt.Errorf("setting up authorization: %w", err)
	}
	return authn, authz, nil
}

// noExpressions keeps the factory from building a CEL environment, which only
// match conditions use, and we set none.
type noExpressions struct{}

func (noExpressions) CompileCELExpression(authorizationcel.ExpressionAccessor) (authorizationcel.CompilationResult, error) {
	return authorizationcel.CompilationResult{}, errors.New("match conditions are not supported")
}

//! The services on the endpoint, and the envelopes of their replies.

use http::{HeaderValue, Response, StatusCode, header};
use serde_json::{Value, json};

use super::{call_ec2, cluster, ecr, prices};
use crate::ec2::account;
use crate::ec2::cloud::Cloud;
use crate::ec2::wire::{ApiError, ApiResult, Form, Params, Xml};

const EC2_NAMESPACE: &str = "http://ec2.amazonaws.com/doc/2016-11-15/";
const STS_NAMESPACE: &str = "https://sts.amazonaws.com/doc/2011-06-15/";

#[derive(Clone, Copy)]
pub(super) enum Service {
    Ec2,
    Sts,
    Ecr,
    Pricing,
    Ssm,
    Eks,
}

impl Service {
    pub fn of(target: Option<&str>, action: &str) -> Self {
        match (target, action) {
            (Some(_), "GetProducts") => Self::Pricing,
            (Some(_), "GetParameter") => Self::Ssm,
            (Some(_), "DescribeCluster") => Self::Eks,
            (Some(_), _) => Self::Ecr,
            (None, "GetCallerIdentity") => Self::Sts,
            (None, _) => Self::Ec2,
        }
    }

    /// Gives the body of the reply.
    pub fn call(self, cloud: &mut Cloud, action: &str, params: &Params, request_id: &str) -> ApiResult<String> {
        match self {
            Self::Ec2 => {
                let contents = call_ec2(cloud, action, params)?;
                Ok(Xml::document(&format!("{action}Response"), Some(EC2_NAMESPACE), |xml| {
                    xml.text("requestId", request_id);
                    xml.append(&contents);
                }))
            }
            Self::Sts => Ok(caller_identity(request_id)),
            Self::Ecr => Ok(ecr::call(cloud, action, params)?.to_string()),
            Self::Ssm => Ok(cluster::get_parameter(cloud, params)?.to_string()),
            Self::Eks => Ok(cluster::describe(cloud, params)?.to_string()),
            Self::Pricing => Ok(prices::get_products(params)?.to_string()),
        }
    }

    pub fn respond(self, result: ApiResult<String>, request_id: &str) -> Response<String> {
        let status = result.as_ref().map_or_else(ApiError::status, |_| StatusCode::OK);
        let mut response = Response::new(result.unwrap_or_else(|error| self.error_body(&error, request_id)));
        *response.status_mut() = status;
        let content_type = match self {
            Self::Ec2 | Self::Sts => "text/xml;charset=UTF-8",
            Self::Ecr | Self::Pricing | Self::Ssm | Self::Eks => "application/x-amz-json-1.1",
        };
        response.headers_mut().insert(header::CONTENT_TYPE, HeaderValue::from_static(content_type));
        if let Ok(request_id) = HeaderValue::from_str(request_id) {
            response.headers_mut().insert("x-amzn-requestid", request_id);
        }
        response
    }

    fn error_body(self, error: &ApiError, request_id: &str) -> String {
        let details = |xml: &mut Xml| {
            xml.text("Code", &error.code);
            xml.text("Message", &error.message);
        };
        match self {
            Self::Ec2 => Xml::document("Response", None, |xml| {
                xml.element("Errors", |xml| xml.element("Error", details));
                xml.text("RequestID", request_id);
            }),
            Self::Sts => Xml::document("ErrorResponse", Some(STS_NAMESPACE), |xml| {
                xml.element("Error", details);
                xml.text("RequestId", request_id);
            }),
            Self::Ecr | Self::Pricing | Self::Ssm | Self::Eks => {
                json!({"__type": error.code, "message": error.message}).to_string()
            }
        }
    }
}

/// The texts of a JSON request by their keys, with those of the first image that it names, and its filters by field.
pub(super) fn json_form(body: &[u8]) -> Form {
    let request: Value = serde_json::from_slice(body).unwrap_or_default();
    let fields = [&request, &request["imageIds"][0]].into_iter().filter_map(Value::as_object).flatten();
    let filters = request["Filters"].as_array().into_iter().flatten();
    let filters = filters.filter_map(|filter| Some((filter["Field"].as_str()?, &filter["Value"])));
    let all = fields.map(|(key, value)| (key.as_str(), value)).chain(filters);
    all.filter_map(|(key, value)| Some((key.to_owned(), value.as_str()?.to_owned()))).collect()
}

fn caller_identity(request_id: &str) -> String {
    Xml::document("GetCallerIdentityResponse", Some(STS_NAMESPACE), |xml| {
        xml.element("GetCallerIdentityResult", |xml| {
            xml.text("Arn", format_args!("arn:aws:iam::{}:user/simulated", account::ID));
            xml.text("UserId", "simulated");
            xml.text("Account", account::ID);
        });
        xml.element("ResponseMetadata", |xml| xml.text("RequestId", request_id));
    })
}

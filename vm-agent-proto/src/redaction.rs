//! `Debug` for the messages that can hold a secret.

use std::fmt::{Debug, Formatter, Result};

use crate::v1::{Blob, Credential, EnvRequest, File, Variable};

impl Debug for Blob {
    fn fmt(&self, f: &mut Formatter<'_>) -> Result {
        f.debug_struct("Blob").field("digest", &self.digest).finish_non_exhaustive()
    }
}

impl Debug for Credential {
    fn fmt(&self, f: &mut Formatter<'_>) -> Result {
        f.debug_struct("Credential").field("username", &self.username).finish_non_exhaustive()
    }
}

impl Debug for EnvRequest {
    fn fmt(&self, f: &mut Formatter<'_>) -> Result {
        f.debug_struct("EnvRequest").field("id", &self.id).finish_non_exhaustive()
    }
}

impl Debug for File {
    fn fmt(&self, f: &mut Formatter<'_>) -> Result {
        f.debug_struct("File").field("path", &self.path).field("mode", &self.mode).finish_non_exhaustive()
    }
}

impl Debug for Variable {
    fn fmt(&self, f: &mut Formatter<'_>) -> Result {
        f.debug_struct("Variable").field("name", &self.name).finish_non_exhaustive()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn secrets_are_left_out() {
        let credential = Credential { username: "robot".into(), password: "hunter2".into(), ..Credential::default() };
        let blob = Blob { digest: "sha256:1".into(), url: "https://a.test/?hunter2".into() };
        let file = File { path: "token".into(), content: "hunter2".into(), ..File::default() };
        let variable = Variable { name: "KEY".into(), value: "hunter2".into() };
        let shown = format!("{blob:?} {credential:?} {file:?} {variable:?}");
        assert!(shown.contains("robot") && shown.contains("token") && shown.contains("KEY"), "{shown}");
        assert!(!shown.contains("hunter2"), "{shown}");
    }
}

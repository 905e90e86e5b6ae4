import uuid

from django import forms


class OrderForm(forms.Form):
    """Each showing of the form has a token of its own, so a repeat can be told from a new order."""

    token = forms.UUIDField(widget=forms.HiddenInput, initial=uuid.uuid4, required=False)

    def clean_token(self) -> uuid.UUID:
        return self.cleaned_data["token"] or uuid.uuid4()
